"""Judging one file of conf.d with no other file at hand. Only what no other file could mend is refused."""

from typing import Any

from msgspec import structs

from agent.config import files, presets
from agent.config.build import check_top_level, plain_tables
from agent.config.files import ConfigError
from agent.config.schema import CheckTable, GateTable
from agent.config.specs import NODE_WIDE, Plugins, check_severity, split_keys, type_of, unknown_type
from agent.config.tables import Tables
from checks.catalog import built_in, built_in_types


def validate(file: str, written: dict[str, Any], plugins: Plugins) -> list[str]:
    """Raises ConfigError. Gives a remark on each table that could be judged only in part."""
    files.applying([(file, written)], "")
    _, moved = presets.with_key_moved(file, {key: v for key, v in written.items() if key != "only_on"})
    merged, origins = files.merge([(file, moved)])
    tables = Tables(origins)
    check_top_level(tables, merged)
    for name, kind in plain_tables().items():
        tables.convert_part(name, merged.get(name, {}), kind)
    presets.laid_beneath([(file, moved)])
    for name, table in tables.table("gates", merged.get("gates", {})).items():
        tables.convert_part(f"gates.{name}", table, GateTable)
    checks = tables.table("checks", merged.get("checks", {}))
    return [remark for name, table in checks.items() if (remark := _check(tables, plugins, name, table))]


def _check(tables: Tables, plugins: Plugins, name: str, table: object) -> str:
    key = f"checks.{name}"
    shared, own = split_keys(tables, name, table)

    def as_type(check_type: str) -> None:
        check = built_in(check_type)
        tables.convert_part(key, own, check.settings, also=CheckTable.__struct_fields__)
        check_severity(tables, key, shared, check)

    check_type = type_of(name, table)
    if check_type in built_in_types():
        as_type(check_type)
        return ""
    installed = plugins.installed()
    if shared.type and check_type not in installed:
        unknown_type(tables, f"{key}.type", check_type, installed)
    if check_type in installed:
        return f"{key}: a plugin's own keys are judged only in a whole config"
    # Its type is in another file, so its keys must suit some type.
    refusals = []
    for candidate in sorted(built_in_types(), key=lambda each: len(own.keys() - _keys(each))):
        try:
            as_type(candidate)
            break
        except ConfigError as error:
            refusals.append(error)
    else:
        if not installed:
            raise refusals[0]
    return f"{key}: another file must give its type"


def _keys(check_type: str) -> set[str]:
    return {field.encode_name for field in structs.fields(built_in(check_type).settings)} - {NODE_WIDE}
