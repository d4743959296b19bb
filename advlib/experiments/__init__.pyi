from .claims import Claim as Claim
from .claims import Condition as Condition
from .grid import Grid as Grid
from .setups import SetupA as SetupA
from .setups import SetupB as SetupB
from .setups import others as others
