"""`healthctl config validate`: the config as this node sees it, as other nodes would, or one file of it."""

import os
from collections.abc import Iterator
from typing import Any

from msgspec import Struct

from agent.config import credentials, files, fragment, hostlist, presets, reading
from agent.config.boards import Choice
from agent.config.files import ConfigError
from agent.config.reading import Document
from agent.config.schema import Config
from agent.config.tables import suggestion
from agent.engine.configuration import InstalledPlugins, build_read, preset_warning
from agent.errors import UsageError


class View(Struct):
    """A config, or a fragment of one, that was found valid."""

    files: list[str]
    config: Config | None = None
    nodes: str = ""
    warnings: list[str] = []
    remarks: list[str] = []

    @classmethod
    def of(cls, config: Config, nodes: str = "") -> "View":
        return cls([file for file, _ in config.documents], config, nodes)

    def lines(self) -> Iterator[str]:
        scope = f" on {self.nodes}" if self.nodes else "" if self.config else " as a fragment"
        yield f"valid{scope}: {', '.join(self.files) or 'no config file, so the defaults'}"
        if config := self.config:
            yield f"checks: {', '.join(config.checks) or 'none'}"
            if preset := config.source.choice or config.agent.preset:
                yield f"preset: {preset}"
            if config.source.left_out:
                yield f"for other nodes: {', '.join(config.source.left_out)}"
        yield from self.remarks

    def as_json(self) -> dict[str, Any]:
        config = self.config
        return {
            "files": self.files,
            "checks": list(config.checks) if config else [],
            "preset": (config.agent.preset if config else None) or None,
            "for_other_nodes": config.source.left_out if config else [],
            "warnings": [*self.warnings, *self.remarks],
        }


def as_json(views: list[View]) -> dict[str, Any]:
    by_nodes = {view.nodes: view.as_json() for view in views if view.nodes}
    return {"valid": True, **views[0].as_json(), **({"nodes": by_nodes} if by_nodes else {})}


def here(named: str | None) -> View:
    """Valid if this node's agent would take it, as a reload needs to know. Other nodes' files only warn."""
    written = reading.read_files(named)
    config = build_read(reading.settle(written, os.uname().nodename, reading.from_hardware))
    credentials.read(config.agent)
    view = View.of(config)
    if misfit := preset_warning(config):
        view.warnings.append(misfit.detail)
    for document in _left_out(written, config):
        try:
            fragment.validate(*document, InstalledPlugins())
        except ConfigError as error:
            view.warnings.append(f"the nodes that it is for may refuse {error}")
    return view


def by_content(named: str | None, nodes: str | None, preset: str | None) -> list[View]:
    """One view for each set of `nodes` that the same files apply to. With None, for this host's name."""
    if preset and preset.lower() not in presets.names():
        raise UsageError(f"--preset: no preset {preset}; {suggestion(preset, presets.names())}")
    choice = Choice(preset.lower(), "as --preset says") if preset else Choice("", "no hardware was read")
    written = reading.read_files(named, to_run=False)
    if nodes is None:
        config = build_read(reading.settle(written, os.uname().nodename, lambda _: choice))
        for document in _left_out(written, config):
            fragment.validate(*document, InstalledPlugins())
        return [View.of(config)]
    views = []
    for alike in _alike(written, nodes):
        try:
            config = build_read(reading.settle(written, alike[0], lambda _: choice, alike[0]))
        except ConfigError as error:
            raise ConfigError(f"on {hostlist.compress(alike)}: {error}") from None
        views.append(View.of(config, hostlist.compress(alike)))
    return views


def of_fragment(file: str) -> View:
    path, written = files.read_document(os.path.abspath(file))
    return View([path], remarks=fragment.validate(path, written, InstalledPlugins()))


def _left_out(written: list[Document], config: Config) -> list[Document]:
    return [document for document in written if document[0] in config.source.left_out]


def _alike(written: list[Document], nodes: str) -> list[list[str]]:
    if not (names := hostlist.expand(nodes)):
        raise UsageError("--node needs a name, or a host list such as gpu[001-072],login1")
    limits = list(files.limits(written).values())
    groups: dict[tuple[bool, ...], list[str]] = {}
    for name in names:
        groups.setdefault(tuple(limit.covers(name) for limit in limits), []).append(name)
    return list(groups.values())
