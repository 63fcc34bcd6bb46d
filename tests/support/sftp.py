"""An SFTP server on loopback that only reads."""

import socket
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import paramiko


class Files(paramiko.SFTPServerInterface):
    def stat(self, path):
        if not Path(path).exists():
            return paramiko.SFTP_NO_SUCH_FILE
        return paramiko.SFTPAttributes.from_stat(Path(path).stat(), Path(path).name)

    lstat = stat

    def list_folder(self, path):
        return [self.stat(inner) for inner in Path(path).iterdir()]

    def open(self, path, flags, attributes):
        handle = paramiko.SFTPHandle(flags)
        handle.readfile, handle.stat = Path(path).open("rb"), lambda: self.stat(path)  # noqa: SIM115
        return handle


@contextmanager
def sftp_server(password):
    class Login(paramiko.ServerInterface):
        def check_auth_password(self, username, given):
            return paramiko.AUTH_SUCCESSFUL if given == password else paramiko.AUTH_FAILED

        def check_channel_request(self, kind, number):
            return paramiko.OPEN_SUCCEEDED

    def serve():
        with suppress(OSError):
            while True:
                transports.append(paramiko.Transport(listener.accept()[0]))
                transports[-1].add_server_key(key)
                transports[-1].set_subsystem_handler("sftp", paramiko.SFTPServer, Files)
                transports[-1].start_server(server=Login())

    key, transports = paramiko.ECDSAKey.generate(), []
    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=serve, daemon=True).start()
        yield listener.getsockname()[1]
    for transport in transports:
        transport.close()
