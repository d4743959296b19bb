from .store import Job as Job
from .store import Result as Result
from .store import Store as Store
from .store import Work as Work
from .store import in_order as in_order
from .store import read_entry as read_entry
from .store import write_entry as write_entry
