import from_torch_process as script
import pytest

import kit
import purestep as ps


@pytest.mark.slow
def test_a_new_process_resumes_with_the_same_bits(tmp_path):
    unbroken = {}
    for name in script.OPTIMIZERS:
        init, step = script.made(name)
        ps.save(tmp_path / name, state := kit.run(step, init(), script.DATA[:4]))
        unbroken[name] = kit.run(step, state, script.DATA[4:])
    kit.python(script.__file__, tmp_path, PYTHONHASHSEED="random")
    for name, state in unbroken.items():
        kit.assert_trees_equal(ps.load(tmp_path / f"{name} ended", state.clone()), state)
