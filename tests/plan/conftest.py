import pytest

from kernelproof.plan.inputs import make_plan


@pytest.fixture
def read(tmp_path):
    def cases(text):
        """The ids, each with the reason if it is unsupported."""
        (tmp_path / "given").write_text(text, encoding="utf-8")
        found = make_plan([str(tmp_path / "given")]).cases
        return [f"{case.id}: {case.unsupported}" if case.unsupported else case.id for case in found]

    return cases
