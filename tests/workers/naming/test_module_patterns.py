import random
import re

from peft.utils.other import get_pattern_key

from ckptforge_workers.naming import module_patterns
from ckptforge_workers.naming.module_patterns import ModulePatterns


def test_the_value_is_the_one_that_peft_finds():
    choose = random.Random(0)
    spellings = [
        str,
        re.escape,
        "^{}".format,
        "{}$".format,
        "{}.*".format,
        "b|{}".format,
        lambda key: f"^{re.escape(key)}",
    ]

    def name():
        return "".join(choose.choices("ab._-\n", (8, 4, 8, 1, 1, 0.3), k=choose.randint(1, 5)))

    found = 0
    for _ in range(150):
        values = {choose.choice(spellings)(name()): value for value in range(12)} | {"a+b": 12}
        patterns = ModulePatterns(values)
        for module in ["a+b", *(name() for _ in range(40))]:
            expected = values.get(get_pattern_key(values, module), -1)
            assert patterns.get(module, -1) == expected, (module, values)
            found += expected >= 0
    assert 1000 < found < 5000


def test_a_key_for_each_module_runs_no_expression(monkeypatch):
    monkeypatch.delattr(module_patterns, "Pattern")
    names = [f"model.layers.{index}.self-attn.q_proj" for index in range(30)]
    for keys in (names, [f"^{re.escape(name)}" for name in names], [name.removeprefix("model.") for name in names]):
        patterns = ModulePatterns({key: index for index, key in enumerate(keys)})
        assert [patterns.get(name, None) for name in names] == list(range(30))
