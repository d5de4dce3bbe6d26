"""The config that the agent runs on: with its plugins described, and the last good one if it is refused."""

from collections.abc import Callable, Sequence
from typing import Any

from msgspec import structs

from agent import __version__
from agent.config import boards, files, reading
from agent.config.build import Document, build_config
from agent.config.files import ConfigError
from agent.config.schema import Config
from agent.config.specs import Described
from agent.errors import UsageError
from agent.reasons import CONFIG_REJECTED, WRONG_PRESET
from agent.state import keys
from agent.state.store import Store
from checks import Finding
from checks.readers.sysfs import attribute


class InstalledPlugins:
    """Imports the code for plugins only on a node that has some, since that import is slow."""

    def installed(self) -> dict[str, str]:
        from agent.engine import plugins

        return plugins.installed()

    def describe(self, entry_point: str, settings: dict[str, Any]) -> Described:
        from agent.engine import plugins

        return plugins.describe(entry_point, settings)


def build(documents: list[Document], only: Sequence[str] = ()) -> Config:
    """Blocks while a plugin is described. With `only`, those checks run and no others."""
    return build_config(documents, InstalledPlugins(), only)


def build_read(read: reading.Reading) -> Config:
    return structs.replace(build(read.documents), source=read.source)


def read_config(named: str | None) -> Config:
    """Raises ConfigError, whatever goes wrong, so that the last good config can always take its place."""
    try:
        return build_read(reading.read(named))
    except ConfigError:
        raise
    except Exception as error:
        # Only the kind of error, since its text may quote a password.
        problem = str(error) if isinstance(error, UsageError) else f"reading it raised {type(error).__name__}"
        raise ConfigError(f"{files.main_file(named)}: {problem}") from error


def versions(config: Config) -> dict[str, str]:
    """What `fleet` compares between nodes."""
    return {
        "config": config.source.digest or "last-good",
        "healthctl": __version__,
        "nvidia_driver": attribute(f"{config.paths.sysfs}/module/nvidia/version"),
    }


def preset_warning(config: Config) -> Finding | None:
    preset = (config.agent.preset or "").lower()
    why = boards.misfit(preset, config.paths.sysfs) if preset else ""
    return WRONG_PRESET("preset", why) if why else None


def read_or_last_good(
    named: str | None, prove: Callable[[Config], object] = lambda config: None
) -> tuple[Config, Finding | None]:
    """One typo, rolled out to every node, must not empty the cluster.

    `prove` raises ConfigError for a config that is valid and yet cannot be used.
    """
    try:
        prove(config := read_config(named))
        return config, None
    except ConfigError as error:
        documents = Store(files.locate(named)["state_dir"]).get(keys.LAST_GOOD_CONFIG, list[Document])
        if documents is None:
            raise
        try:
            return build(documents), rejection(error)  # not proved, as there is nothing else to fall back on
        except ConfigError:
            raise error from None


def rejection(error: ConfigError) -> Finding:
    return CONFIG_REJECTED("config", f"{error} (carrying on with the last good config)")
