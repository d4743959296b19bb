import re

import advlib
from benchmarks import breadth


def test_the_breadth_benchmark_covers_every_public_function(tmp_path):
    named = set(re.findall(r"\w+", " ".join(breadth.cases(10, tmp_path))))
    not_cases = {"AttackResult", "Augmentation", "InputError", "Recipe", "RobustAccuracy", "Run"}
    assert set(advlib.__all__) - named == not_cases
