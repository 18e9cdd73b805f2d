"""The known release that a build descends from. It decides which features are required and which defects allowed."""

from dataclasses import dataclass

from packaging.version import InvalidVersion, Version

from .releases import Release, known_releases, newest_that_has_run, release_named


@dataclass(frozen=True)
class Baseline:
    release: Release
    is_ancestor: bool = True
    """This is false for a build that is older than the release, and so need not have its features."""
    next_release: Release | None = None
    """For a version between two known releases of a series, this is the later one."""
    is_the_builds_version: bool = True
    """Whether the build is that very release with changes of its own, and so reads allocator settings as it does."""

    @property
    def features(self) -> frozenset[str]:
        """These are the features that the build must have."""
        if not self.is_ancestor:
            return frozenset()
        return self.release.features & (self.next_release or self.release).features

    @property
    def defects(self) -> tuple[str, ...]:
        """These are the defects that the build may have."""
        return tuple(sorted({*self.release.defects, *(self.next_release or self.release).defects}))

    def __str__(self) -> str:
        if self.next_release:
            return f"{self.release.version}, with the defects of {self.next_release.version} allowed too"
        if not self.is_ancestor:
            return f"{self.release.version}, whose features an earlier version need not have"
        return self.release.version


def baseline_for(version: str, chosen: str | None = None) -> Baseline:
    """Return the baseline of a build of this version, or the chosen one. Raise SetupError if that is not known."""
    if chosen is not None:
        return Baseline(release_named(chosen))
    try:
        public = Version(Version(version).public)
    except InvalidVersion:
        return Baseline(newest_that_has_run(), is_ancestor=False, is_the_builds_version=False)

    releases = {Version(name): release for name, release in known_releases().items()}
    if public in releases:
        return Baseline(releases[public])
    earlier = [each for each in releases if each < public]
    later = [each for each in releases if each > public]
    following = releases[later[0]] if later and _series(later[0]) == _series(public) else None
    if not earlier or (following and _series(earlier[-1]) != _series(public)):
        # Each series has a branch of its own, so its first known release is nearer than the last of the one before.
        return Baseline(releases[later[0]], is_ancestor=False, is_the_builds_version=False)
    return Baseline(releases[earlier[-1]], next_release=following, is_the_builds_version=False)


def _series(version: Version) -> tuple[int, int]:
    return version.major, version.minor
