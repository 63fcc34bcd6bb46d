"""The command that starts the app."""

import difflib
import os
from argparse import Namespace
from urllib.parse import urlsplit

from tensorlib.cli.output import warn
from tensorlib.core.errors import TensorlibError
from tensorlib.hosting.policy import Policy
from tensorlib.sources import opening


def serve(options: Namespace) -> int:
    from tensorlib.ui.launch import launch

    for path in [*options.paths, *options.root]:
        local = opening.without_file_scheme(path)
        if opening.is_url(local) or path in opening.DEMO_RUNS or opening.existing(local):
            continue
        if difflib.get_close_matches(path, options.commands, 1, 0.75) or opening.is_named_as_a_file(path):
            raise TensorlibError(
                f"{path} does not exist, and is no command. Check the path, or see tensorloupe --help."
            )
        warn(f"{path} does not exist yet. The app waits for it.")
    settings = {
        "ROOTS": ",".join(options.root),
        "PUBLIC_URL": options.public_url,
        "SHARED_UPLOADS": options.shared_uploads,
    }
    settings["NO_TOKEN"] = "1" if options.no_token else ""
    os.environ.update({f"TENSORLOUPE_{key}": value for key, value in settings.items() if value})
    policy = Policy.of(options.host or "127.0.0.1", options.paths, os.environ)
    flags = {"server.address": options.host, "server.port": options.port}
    flags["server.baseUrlPath"] = urlsplit(policy.public_url or "").path.strip("/")
    flags["server.headless"] = "true" if options.no_browser or policy.hosted else ""
    launch([f"--{key}={value}" for key, value in flags.items() if value], options.paths)
    return 0
