"""Extended capabilities in a function's config space. The numbers are those of Linux's pci_regs.h."""

import os

_FIRST_EXTENDED = 0x100
_ACS, _ATS = 0x0D, 0x0F
_CONTROL = 6  # in both capabilities
_ATS_ENABLE = 0x8000
_MAX_CAPABILITIES = 480  # as many as fit, should the list run in a circle

ACS_BITS = (
    "SrcValid",
    "TransBlk",
    "ReqRedir",
    "CmpltRedir",
    "UpstreamFwd",
    "EgressCtrl",
    "DirectTrans",
)  # lspci's


def acs_control(folder: str) -> int | None:
    """0 for a bridge that has no ACS, and None where that cannot be known."""
    try:
        return _control_word(folder, _ACS) or 0
    except OSError:
        return None


def ats_is_off(folder: str) -> bool:
    try:
        control = _control_word(folder, _ATS)
    except OSError:
        return False
    return control is not None and not control & _ATS_ENABLE


def _control_word(folder: str, capability: int) -> int | None:
    """Only the words on the way are read, since each is a request to the device."""
    file = os.open(f"{folder}/config", os.O_RDONLY)
    try:
        at = _FIRST_EXTENDED
        for _ in range(_MAX_CAPABILITIES):
            header = _read(file, at, 4)
            if header & 0xFFFF == capability:
                return _read(file, at + _CONTROL, 2)
            if (at := header >> 20 & 0xFFC) < _FIRST_EXTENDED:
                return None
        raise OSError("the list of capabilities has no end")
    finally:
        os.close(file)


def _read(file: int, at: int, size: int) -> int:
    data = os.pread(file, size, at)
    # Without CAP_SYS_ADMIN the file ends after 64 bytes. A device that does not answer reads as all ones.
    if len(data) < size or data == b"\xff" * size:
        raise OSError("config space cannot be read")
    return int.from_bytes(data, "little")
