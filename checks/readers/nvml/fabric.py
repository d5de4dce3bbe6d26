"""A GPU's registration with the NVLink fabric. Several releases of pynvml declare these structs wrongly."""

from ctypes import Structure, c_int, c_ubyte, c_uint, sizeof

from checks.readers.nvml.readings import Fabric, Return
from checks.readers.nvml.session import Device


class _V1(Structure):
    _fields_ = (("cluster", c_ubyte * 16), ("status", c_int), ("clique", c_uint), ("state", c_ubyte))


class _V2(Structure):
    _fields_ = (("version", c_uint), *_V1._fields_, ("health_mask", c_uint))


class _V3(Structure):
    _fields_ = (*_V2._fields_, ("health_summary", c_ubyte))


def read_fabric(device: Device) -> Fabric | None:
    """With the newest struct that the driver takes. None where the GPU has no fabric."""
    for function, info in (
        ("GpuFabricInfoV", _V3(version=3 << 24 | sizeof(_V3))),
        ("GpuFabricInfoV", _V2(version=2 << 24 | sizeof(_V2))),
        ("GpuFabricInfo", _V1()),
    ):
        if device.fill("fabric", function, info):
            return _plain(info)
        if "fabric" in device.failures:
            break
    return None


def _plain(info: Structure) -> Fabric | None:
    cluster = bytes(info.cluster)
    fabric = Fabric(
        info.state,
        info.status,
        cluster.hex() if any(cluster) else "",
        info.clique,
        getattr(info, "health_mask", 0),
        getattr(info, "health_summary", 0),
    )
    unsupported = fabric.state == 0 or (fabric.completed and fabric.status == Return.NOT_SUPPORTED)
    return None if unsupported else fabric
