import pytest

from orchestrator.base.frozen import Frozen


class Point(Frozen):
    x: int
    y: int = 0

    @property
    def total(self):
        return self.x + self.y


def test_a_copy_changes_only_the_fields_that_are_named():
    assert Point(x=1).but(y=2) == Point(x=1, y=2)


@pytest.mark.parametrize("name", ["z", "total"])
def test_a_copy_refuses_a_name_that_is_not_a_field(name):
    with pytest.raises(TypeError, match=f"Point has no field {name}"):
        Point(x=1).but(y=2, **{name: 3})
