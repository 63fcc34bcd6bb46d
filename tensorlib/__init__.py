from tensorlib.model import TensorlibError
from tensorlib.sources import open_run as open
