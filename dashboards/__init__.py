"""The source of config/grafana/dashboards/, written with Grafana's own SDK. `make dashboards` runs it."""

import json
import warnings
from pathlib import Path

FOLDER = Path(__file__).parent.parent / "config/grafana/dashboards"


def files() -> dict[Path, str]:
    with warnings.catch_warnings():
        # The SDK would rather we used its second schema, which older releases of Grafana cannot load.
        warnings.simplefilter("ignore", DeprecationWarning)
        from grafana_foundation_sdk.cog.encoder import JSONEncoder

        from dashboards import fleet, node

    written = {}
    for builder in (fleet.dashboard(), node.dashboard()):
        model = json.loads(JSONEncoder().encode(builder.build()))
        panels = [panel for top in model["panels"] for panel in (top, *top.get("panels", ()))]
        for number, panel in enumerate(panels, 1):
            panel["id"] = number
        for link in model["links"]:
            del link["placement"]  # which the SDK sets to a menu, out of sight
        written[FOLDER / f"{model['uid']}.json"] = json.dumps(model, indent=1) + "\n"
    return written
