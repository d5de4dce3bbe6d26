"""What the self-test does in its children, each of which lives for a few commands."""

from msgspec import Struct

from checks import Step
from checks.nvme_selftest.proof import Snapshot
from checks.readers.nvme.admin import (
    ALL_NAMESPACES,
    INVALID_FIELD,
    INVALID_NAMESPACE,
    CommandError,
    Refusal,
    opened,
)

PRELOAD = ("ctypes",)


class Order(Struct, frozen=True):
    device: str
    serial: str
    code: int
    nsid: int | None


class Reply(Struct, frozen=True):
    snapshot: Snapshot | None = None
    refusal: Refusal | None = None


def look(step: Step, device: str) -> Reply:
    try:
        with opened(device, step) as admin:
            identity = admin.identify()
            if not identity.can_self_test:
                return Reply(Snapshot(identity))
            return Reply(Snapshot(identity, admin.smart().power_on_hours, admin.self_test_page()))
    except CommandError as error:
        return Reply(refusal=error.refusal)


def start(step: Step, order: Order) -> Reply:
    try:
        with opened(order.device, step) as admin:
            # A hot-plug can hand the name to another drive, which nobody asked us to test.
            if (serial := admin.identify().serial) != order.serial:
                raise RuntimeError(f"{order.device} is now serial {serial}, not {order.serial}")
            try:
                admin.start_self_test(order.code, ALL_NAMESPACES)
            except CommandError as error:
                if not order.nsid or error.refusal.status not in (INVALID_FIELD, INVALID_NAMESPACE):
                    raise
                admin.start_self_test(order.code, order.nsid)
    except CommandError as error:
        return Reply(refusal=error.refusal)
    return Reply()
