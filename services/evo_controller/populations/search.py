"""The methods that search within a budget of tokens. They store nothing, and see only the seed and the results."""

import math
from dataclasses import dataclass
from functools import cached_property
from random import Random

from evo_controller.populations import breeding
from evo_controller.populations.members import NewMember, charge, ranked
from evo_controller.run_configs import RunFields
from evo_controller.tables import Launch, Population
from evomesh.contracts.events.genes import Genes
from evomesh.core.run_config import OFFLINE

# Shares of the budget that is left after the pilot.
_TRIAL = 0.04  # of each member of a race
_STRETCH = 0.15  # of a member that continues alone in RL
_BOLDER = 2.0


@dataclass
class Search:
    population: Population
    generations: list[list[Launch]]  # all that have ended, from the pilot's last on
    spent: int
    champion_genes: Genes | None

    def next_generation(self) -> list[NewMember]:
        """Empty once the budget is spent."""
        if self._left_for_each(1) < self._least_work:
            return []
        methods = {"random_search": self._random_search, "halving": self._halving, "evolution": self._evolution}
        members = methods[self.population.config.method]()
        while len(members) > 1 and sum(map(self._expected_cost, members)) > self._left:
            members.remove(max(members[1:], key=self._expected_cost))
        return members

    def _random_search(self) -> list[NewMember]:
        if len(self.generations) > 1:
            return []
        size = self._affordable(self.population.config.population_size)
        return self._founders(self._spread(size), self._length(self._left_for_each(size), is_last=True))

    def _halving(self) -> list[NewMember]:
        """Each round gets the same share of the budget, and the better half goes on."""
        is_first = len(self.generations) == 1
        if not is_first and len(self.generations[-1]) == 1:
            return []
        size = self.population.config.population_size if is_first else math.ceil(len(self.generations[-1]) / 2)
        size = self._affordable(size)
        rounds_left = math.ceil(math.log2(size)) + 1
        length = self._length(self._left_for_each(size, share=1 / rounds_left), is_last=size == 1)
        if is_first:
            return self._founders(self._spread(size), length)
        return [self._child(member, length) for member in ranked(self.generations[-1])[:size]]

    def _evolution(self) -> list[NewMember]:
        """Short races find the settings, and the leader gets the rest of the budget."""
        if len(self.generations) == 1:
            return self._first_race()
        if self._imitates and len(self.generations[-1]) == 1:  # its rate has fallen to 0
            return []
        leader = self._leader
        trial = self._share(_TRIAL)
        challengers = self._challengers(leader, self._length(trial))
        if challengers and self._left_for_each(len(challengers) + 1, share=0.5) >= max(trial, self._least_work):
            return [self._child(leader, self._length(trial)), *challengers]
        stretch = self._share(_STRETCH)
        if self._imitates or self._left_for_each(2) < stretch:
            return [self._child(leader, self._length(self._left_for_each(1), is_last=True))]
        return [self._child(leader, self._length(stretch))]

    def _first_race(self) -> list[NewMember]:
        """The defaults take part, so a search that finds nothing better ends with them."""
        config = self.population.config
        defaults = self._pilot.genes or {}
        near = [breeding.bolder(defaults, config.gene_ranges, factor) for factor in (_BOLDER, 1 / _BOLDER)]
        candidates = [defaults, self.champion_genes or defaults, *near, *self._spread(config.population_size)]
        distinct = [genes for index, genes in enumerate(candidates) if genes not in candidates[:index]]
        all_genes = distinct[: self._affordable(config.population_size, share=0.5)]
        if len(all_genes) == 1:
            return self._founders(all_genes, self._length(self._left_for_each(1), is_last=True))
        trial = min(self._share(_TRIAL), self._left_for_each(len(all_genes), share=0.5))
        return self._founders(all_genes, self._length(trial))

    @property
    def _leader(self) -> Launch:
        """The first slot has the settings that led before. In RL it stays ahead unless it loses by more than chance."""
        holder = self.generations[-1][0]
        best = ranked(self.generations[-1])[0]
        if self._imitates or holder.fitness is None or holder.result is None:
            return best
        assert best.fitness is not None
        return best if best.fitness - holder.fitness > math.sqrt(2) * holder.result.standard_error else holder

    def _challengers(self, leader: Launch, length: RunFields) -> list[NewMember]:
        """Settings that won the first race are taken further. In RL, a leader that has stalled meets mutants."""
        ranges = self.population.config.gene_ranges
        genes = leader.genes or {}
        if len(self.generations) == 2:
            for factor in (_BOLDER, 1 / _BOLDER):
                further = breeding.bolder(genes, ranges, factor)
                if genes == breeding.bolder(self._pilot.genes or {}, ranges, factor) and further != genes:
                    return [NewMember(further, leader.run_id, length)]
        if len(self.generations[-1]) == 1 and self.population.improved_in < self.population.generation:
            best = self._best
            mutants = breeding.mirrored(best.genes or {}, ranges, self._rng)
            return [NewMember(mutant, best.run_id, length) for mutant in mutants]
        return []

    # Members

    def _founders(self, all_genes: list[Genes], length: RunFields) -> list[NewMember]:
        return [NewMember(genes, self._pilot.run_id, length) for genes in all_genes]

    def _child(self, parent: Launch, length: RunFields) -> NewMember:
        return NewMember(parent.genes or {}, parent.run_id, length)

    def _spread(self, count: int) -> list[Genes]:
        return breeding.initial_genes(self.population.config.gene_ranges, count, self._rng)

    def _length(self, tokens: int, *, is_last: bool = False) -> RunFields:
        """Imitation keeps its rate until its last generation, and only then lets it fall."""
        length: RunFields = {"budget": max(tokens, 1)}
        if self._imitates:
            length["lr_schedule"] = "linear" if is_last else "constant"
        return length

    @cached_property
    def _rng(self) -> Random:
        return breeding.seeded(self.population.config.seed, self.population.generation)

    @property
    def _pilot(self) -> Launch:
        return self.generations[0][0]

    @property
    def _best(self) -> Launch:
        everyone = (member for generation in self.generations for member in generation)
        return next(member for member in everyone if member.run_id == self.population.best_run)

    @property
    def _imitates(self) -> bool:
        return self.population.config.training["algorithm"] in OFFLINE

    # The budget

    @property
    def _left(self) -> int:
        assert self.population.config.budget
        return self.population.config.budget - self.spent

    def _share(self, share: float) -> int:
        spent_after_pilot = sum(charge(member) for members in self.generations[1:] for member in members)
        return round(share * (self._left + spent_after_pilot))

    def _left_for_each(self, members: int, share: float = 1.0) -> int:
        """For training, if so many members divide this share of what is left, and each is validated."""
        return math.floor(share * self._left / members) - self._validation

    @property
    def _validation(self) -> int:
        results = [member.result for member in self.generations[-1] if member.result]
        return max(result.tokens - result.training_tokens for result in results)

    @property
    def _least_work(self) -> int:
        return self._update_cost(self._reference.genes or {})

    @property
    def _reference(self) -> Launch:
        """A member whose last step was one update."""
        return self._pilot if self._imitates else ranked(self.generations[-1])[0]

    def _update_cost(self, genes: Genes) -> int:
        """A member takes at least one update, however little it is given."""
        reference = self._reference
        assert reference.result
        sizes = [name for name in ("batch_size", "group_size") if name in genes]
        scale = math.prod(genes[name] / (reference.genes or genes)[name] for name in sizes)
        return round(scale * reference.result.last_step_tokens)

    def _expected_cost(self, member: NewMember) -> int:
        allowance: int = member.length["budget"]
        return max(allowance, self._update_cost(member.genes)) + self._validation

    def _affordable(self, members: int, share: float = 1.0) -> int:
        """At most so many, and at least one."""
        sizes = (size for size in range(members, 1, -1) if self._left_for_each(size, share) >= self._least_work)
        return next(sizes, 1)
