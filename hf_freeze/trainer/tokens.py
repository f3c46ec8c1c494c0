"""The tokens that a freeze would keep from being learnt: found ahead in plain data, or else in the first batches."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import islice

import torch

from ..config.dialect import option, training_rows_of_tokens
from ..data.plain_data import ROWS_FOR_A_SEARCH, ROWS_FOR_AN_IMPRESSION, drawn_rows
from ..engines import ranks
from ..findings import Finding, Severity, tell, tolerating_failure
from ..freezing.apply import frozen_by_us
from ..freezing.selection import Selection
from ..freezing.token_needs import BlockedTokens, Exemptions, TokenNeeds
from ..freezing.token_use import COLUMNS, TokenUse
from ..models.adapters import has_adapters
from ..models.tree import parameters_by_name
from ..text import some
from .managed import ManagedTrainer

SEARCH = "The search for tokens that cannot be learnt"
_NEW, _TWINS = "new-tokens-frozen", "twin-tokens"
_MOST_TOKENS_READ = 20_000_000
_BATCHES_TO_CHECK = 16


def needs_of_tokens(trainer: ManagedTrainer, selection: Selection) -> TokenNeeds:
    """Read what the selection does to the model's tokens. All ranks call it."""
    trainable_now = {name for name, weight in parameters_by_name(trainer.model).items() if weight.requires_grad}
    return TokenNeeds(trainer.model, selection, trainable_now | frozen_by_us(trainer.model), trainer.text_tokenizer)


def exemptions_for_data(trainer: ManagedTrainer, selection: Selection) -> Exemptions:
    """Decide what must train for the tokens of a data set that can be read ahead, and say so. All ranks call it."""
    needs = needs_of_tokens(trainer, selection)

    def decide() -> Exemptions:
        if not (needs.may_block and (needs.froze_embedding or needs.froze_head)):
            return Exemptions()
        blocked = _without_ignored(needs.blocked_in(_use_in_dataset(trainer.dataset, needs)), trainer)
        exemptions = needs.exemptions_for(blocked)
        if exemptions:
            tokens = needs.names(blocked.unread | blocked.as_labels)
            what = "the head gets a copy of its own, which trains" if exemptions.untie_head else None
            what = what or f"{some(exemptions.keep)} will train too"
            tell(
                Finding("tokens", "note", f"the data has tokens that the model has yet to learn ({tokens}), so {what}")
            )
        return exemptions

    return ranks.from_first_rank(decide)


def _use_in_dataset(dataset: object, needs: TokenNeeds) -> TokenUse:
    has_suspects = needs.suspects.unread or needs.suspects.as_labels  # any sample may be the one that has them
    use, rows = TokenUse(), drawn_rows(dataset, COLUMNS, ROWS_FOR_A_SEARCH if has_suspects else ROWS_FOR_AN_IMPRESSION)
    while use.n_tokens < _MOST_TOKENS_READ:
        found = needs.count(islice(rows, ROWS_FOR_AN_IMPRESSION), are_collated=False)
        if not found.n_samples:
            break
        use += found
    return use


def _without_ignored(blocked: BlockedTokens, trainer: ManagedTrainer) -> BlockedTokens:
    """Leave out the tokens of a code that the user ignores, and so means to leave unlearnt."""
    if trainer.ignores(_NEW):
        blocked = replace(blocked, unread=set(), unsaid=set())
    if trainer.ignores(_TWINS):
        blocked = replace(blocked, twins={}, markers=set())
    return blocked


class TokenWatch:
    """Looks for blocked tokens in the real batches, when it is too late to let anything more train."""

    def __init__(self, trainer: ManagedTrainer, selection: Selection) -> None:
        """All ranks call it, before the engine is built."""
        self.trainer = trainer
        self._needs = needs_of_tokens(trainer, selection)
        self._batches_left = _BATCHES_TO_CHECK if ranks.on_any(self._needs.may_block) else 0
        self._use = TokenUse()
        # Where we only check, the rules for the data speak of new tokens.
        self._settled_codes = {_NEW} if trainer.only_checks else set()
        self._suspects: dict[str, torch.Tensor] = {}  # by the batch's column; only the first rank can warn
        if ranks.rank() == 0:
            suspects = self._needs.suspects
            by_column = {"input_ids": suspects.unread, "labels": suspects.as_labels}
            self._suspects = {column: torch.tensor(sorted(tokens)).long() for column, tokens in by_column.items()}

    def check(self, batch: object) -> None:
        """Stop the run if one of its first batches has such a token. Later, warn of one. All ranks call it."""
        rows = [batch] if isinstance(batch, Mapping) else []
        if self._batches_left:
            batches_left, self._batches_left = self._batches_left - 1, 0  # if the search fails, it is not tried again
            with ranks.tolerating_together(SEARCH):
                self._use = sum(ranks.gather(self._needs.count(rows, are_collated=True)), self._use)
                # Until the engine is built, other ranks may hold placeholders for the weights.
                findings = list(self._findings(self._use)) if ranks.rank() == 0 else []
                self.trainer.tell_lint(self._unsettled(ranks.gather(findings)[0]))
                self._batches_left = batches_left
        elif rows:
            with tolerating_failure(SEARCH):
                self._warn_of_rare_tokens(rows[0])

    def _warn_of_rare_tokens(self, batch: Mapping[str, object]) -> None:
        """One that comes only now is no reason to end a run that is well under way."""
        for column, suspects in list(self._suspects.items()):
            ids = batch.get(column)
            if not (len(suspects) and isinstance(ids, torch.Tensor) and not ids.is_floating_point()):
                continue
            are_present = torch.isin(suspects.to(ids.device), ids).cpu()
            if are_present.any():
                self._suspects[column] = suspects[~are_present]
                findings = self._unsettled(self._findings(self._needs.count([batch], are_collated=True)))
                tell(*(replace(finding, severity="warning") for finding in findings))

    def _unsettled(self, findings: Iterable[Finding]) -> list[Finding]:
        """Return those of the findings whose codes have not been told yet. From now on they have."""
        findings = [finding for finding in findings if finding.code not in self._settled_codes]
        self._settled_codes.update(finding.code for finding in findings)
        return findings

    def _findings(self, use: TokenUse) -> Iterator[Finding]:
        needs = self._needs
        blocked = _without_ignored(needs.blocked_in(use), self.trainer)
        cure = needs.exemptions_for(blocked)
        if new := blocked.unread | (blocked.unsaid - blocked.twins.keys()):
            frozen = "embeddings" if blocked.unread else "rows in the head"
            message = f"The data has new tokens ({needs.names(new)}), and their {frozen} are frozen, so cannot learn."
            yield Finding(_NEW, self._severity(is_ruined=bool(cure)), message, self._fix(cure))
        if blocked.twins:
            listed = some(
                f"{needs.names([token])} ({twins.number} near-twins)" for token, twins in blocked.twins.items()
            )
            message = (
                f"The labels hold tokens that the frozen head cannot tell from others: {listed}. The model cannot "
                "learn to say them; if one ends a turn, it will not learn to stop."
            )
            # Whoever has frozen the head may have tuned it a little before, which can be enough.
            is_hopeless = any(blocked.twins[token].is_one_identical for token in blocked.markers)
            is_ruined = is_hopeless or bool(cure and blocked.markers)
            yield Finding(_TWINS, self._severity(is_ruined), message, self._fix(cure))

    def _severity(self, is_ruined: bool) -> Severity:
        # A resumed run cannot take the cure, since its optimizer's state belongs to the weights that trained.
        return "error" if is_ruined and not self.trainer.history.first_step else "warning"

    def _fix(self, cure: Exemptions) -> str:
        if cure.untie_head:
            return f"Pass {option('untie_head=True', freeze_untie_head=True)}."
        if cure.keep:
            return f"Pass {option(f'keep={list(cure.keep)}', freeze_keep=','.join(cure.keep))}."
        if has_adapters(self.trainer.model):
            return f"With PEFT, {training_rows_of_tokens()}."
        return "Let the head train, and for new tokens the embedding too."
