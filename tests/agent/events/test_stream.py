from agent.events.kinds import Change, ConfigAdopted, Event, Voided
from agent.events.stream import Stream


def test_each_subscriber_hears_of_its_kind_in_order_though_one_fails(caplog):
    stream, heard = Stream(), []
    stream.subscribe(Event, lambda event: 1 / 0)
    stream.subscribe(Change, lambda event: heard.append(("change", event)))
    unsubscribe = stream.subscribe(Event, lambda event: heard.append(("any", event)))
    stream.publish(ConfigAdopted())
    stream.publish(Voided("xid"))
    unsubscribe()
    stream.publish(Voided("gpu"))
    assert heard == [("change", ConfigAdopted()), ("any", ConfigAdopted()), ("any", Voided("xid"))]
    assert "internal error on ConfigAdopted" in caplog.text
