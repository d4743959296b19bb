from .claims import Claim as Claim
from .claims import Condition as Condition
from .claims import Precondition as Precondition
from .grid import Grid as Grid
from .setup_a import SetupA as SetupA
from .setup_b import SetupB as SetupB
from .setups import others as others
