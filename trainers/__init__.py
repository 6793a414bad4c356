"""One file per method. Every `Trainer` subclass in this folder is registered under its class name."""

from atprompt.engine.opening import foreign_readers
from atprompt.releases.models import read_release

foreign_readers.append(read_release)  # these trainers also open the checkpoints of their authors' code
