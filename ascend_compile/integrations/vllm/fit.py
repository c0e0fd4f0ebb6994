"""Install the table's patches, but only if all of them fit."""

from collections.abc import Iterator
from importlib.metadata import distributions, version

from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ascend_compile.foreign import ForeignNameError
from ascend_compile.integrations.vllm import patches
from ascend_compile.integrations.vllm.patches import TESTED
from ascend_compile.integrations.vllm.patches.common import Group
from ascend_compile.integrations.vllm.patching import Patch

_installed: set[tuple[Patch, int]] = set()
"""With the id of what each row has patched. A patch holds for the whole process, and is installed once."""


def install(group: Group) -> None:
    for row in claim(group):
        row.install()


def claim(group: Group) -> list[Patch]:
    """The rows that the caller is to install. If one does not fit, the error names all such of this platform."""
    if any(misfits(group)):
        raise misfit_error(group)
    rows = [row for _, row in _rows(group) if not _is_installed(row)]
    _installed.update((row, id(row.place[0])) for row in rows)
    return rows


def misfits(group: Group) -> Iterator[str]:
    for reason, row in _rows(group):
        try:
            found = [] if _is_installed(row) else list(row.misfits())
        except (ImportError, AttributeError, ForeignNameError) as error:
            found = [str(error)]
        yield from (f"{row.name}: {each}. Why we patch it: {reason}" for each in found)


def misfit_error(group: Group) -> ForeignNameError:
    found = dict.fromkeys([*misfits(group), *_misfits_of_this_platform()])
    return ForeignNameError("\n- ".join([f"ascend_compile does not fit what is installed. {_versions()}", *found]))


def _misfits_of_this_platform() -> Iterator[str]:
    for group in patches.BY_PLATFORM.get(platform_name(), []):
        yield from (found := list(misfits(group)))
        # The later groups are written with the new names.
        if group is patches.RENAMED and not found:
            install(group)


def platform_name() -> str:
    """The package of vLLM's platform. It is this one for our CPU platform."""
    from vllm.platforms import current_platform

    packages = [each.__module__.partition(".")[0] for each in type(current_platform).__mro__]
    return next((each for each in packages if each in patches.BY_PLATFORM), "")


def untested() -> str | None:
    """What to tell a user of a release that we are not tested with."""
    is_tested = all(each.split("+")[0] in TESTED[name] for name, each in _installed_versions().items())
    return None if is_tested else _versions()


def _installed_versions() -> dict[str, str]:
    return {name: version(name) for name in TESTED if any(distributions(name=name))}


def _versions() -> str:
    found = " and ".join(f"{name} {each}" for name, each in _installed_versions().items())
    tested = ", and ".join(f"{name} {' or '.join(releases)}" for name, releases in TESTED.items())
    return f"This is {found}. ascend_compile is tested with {tested}. Its README says how to install them."


def _rows(group: Group) -> list[tuple[str, Patch]]:
    release = Version(version("vllm")).base_version
    return [(reason, row) for reason, rows in group.items() for row in rows if release in SpecifierSet(row.versions)]


def _is_installed(row: Patch) -> bool:
    return (row, id(row.place[0])) in _installed


def verdict() -> tuple[bool, str]:
    """Needs no model. It may install patches, so it is for a process that does nothing else."""
    from vllm.plugins import load_general_plugins

    load_general_plugins()
    if not (groups := patches.BY_PLATFORM.get(platform_name())):
        return True, 'backend "ascend" does not serve the platform that vLLM has found'
    if any(_misfits_of_this_platform()):
        return False, f"FAILED. {misfit_error({})}"
    rows = sum(len(_rows(each)) for each in groups)
    return True, f"all {rows} patches fit. {untested() or 'These releases are tested.'}"
