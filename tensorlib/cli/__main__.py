import sys

from tensorlib.cli import main

sys.exit(main())
