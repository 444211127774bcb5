import os

import pytest

from funcpar import Error, Mesh
from tests.ranks import run_on_ranks


def test_auto_without_a_launcher_follows_the_hardware():
    assert Mesh.auto().shape == {"devices": 1}
    assert Mesh.auto(8, hardware="h100").shape == {"devices": 8}
    assert Mesh.auto(12, hardware="h100").shape == {"devices": 12}
    mesh = Mesh.auto(32, hardware="h100")
    assert list(mesh.shape.items()) == [("hosts", 4), ("devices", 8)]
    assert mesh.is_simulated and mesh.hardware.name == "h100"
    with pytest.raises(Error, match="at least 1"):
        Mesh.auto(0)


def launched_meshes():
    one_host = Mesh.auto()
    os.environ["LOCAL_WORLD_SIZE"] = "2"
    two_hosts = Mesh.auto()
    return dict(one_host.shape), dict(two_hosts.coordinate), two_hosts.hardware.node_size


def test_auto_follows_the_launched_hosts():
    expected = [({"devices": 4}, {"hosts": rank // 2, "devices": rank % 2}, 2) for rank in range(4)]
    assert run_on_ranks(4, launched_meshes) == expected
