"""Finding out, before a run, that every site is there and has approved the study with the same roster."""

from collections.abc import Iterable, Mapping, Sequence
from statistics import mode

from surlon.protocol.codes import Code
from surlon.protocol.messages import Greeting
from surlon.protocol.roster import FEWEST_SITES_TO_HIDE_AMONG
from surlon_server.federation import raise_refusals


def possible_rosters(enrolled: Sequence[str]) -> list[frozenset[str]]:
    """A study that names no sites was approved with all that were enrolled by then, so later ones change nothing."""
    fewest = min(FEWEST_SITES_TO_HIDE_AMONG, len(enrolled))
    return [frozenset(enrolled[:size]) for size in range(len(enrolled), fewest - 1, -1)]


def agree_on_roster(
    greetings: Iterable[tuple[str, Greeting | Code]], rosters: Sequence[frozenset[str]]
) -> dict[str, Greeting]:
    """The greetings of the one of `rosters` with which all its members approved the study. It waits for no other."""
    heard: dict[str, frozenset[str] | Code] = {}
    said_by: dict[str, Greeting] = {}
    for site, said in greetings:
        heard[site] = said if isinstance(said, Code) else frozenset(said.sites)
        if isinstance(said, Greeting):
            said_by[site] = said
        for roster in rosters:
            if all(heard.get(member) == roster for member in roster):
                return _with_the_same_keys({member: said_by[member] for member in sorted(roster)})
        if all(_objections(heard, roster) for roster in rosters):
            break
    likeliest = max(rosters, key=list(heard.values()).count)
    raise_refusals(_objections(heard, likeliest), "The study")
    raise AssertionError("every site answered, so each roster is either agreed or objected to")


def _with_the_same_keys(greetings: dict[str, Greeting]) -> dict[str, Greeting]:
    usual = mode(said.roster for said in greetings.values())
    raise_refusals({site: Code.ROSTER_CHANGED for site, said in greetings.items() if said.roster != usual}, "The study")
    return greetings


def _objections(heard: Mapping[str, frozenset[str] | Code], roster: frozenset[str]) -> dict[str, Code]:
    return {
        site: said if isinstance(said, Code) else Code.ROSTER_CHANGED
        for site, said in sorted(heard.items())
        if site in roster and said != roster
    }
