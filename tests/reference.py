"""Algorithm 1 and the terms, written literally. Nothing here uses retroopt."""

import copy

import torch
import torch.nn.functional as F


def retrospective(output, past, labels, kappa=2.0, norm="l1"):
    """Eq. 1, for each sample."""
    now, before = output.softmax(1), past.softmax(1)
    one_hot = F.one_hot(labels, output.shape[1]).movedim(-1, 1)
    power = {"l1": 1, "l2": 2}[norm]
    to_target = (now - one_hot).abs().pow(power).sum(1)
    return (kappa + 1) * to_target - kappa * (now - before).abs().pow(power).sum(1)


def distillation(output, past, temperature=3.0, tolerance=None, agreement=0.0):
    student, teacher = (output / temperature).log_softmax(1), (past / temperature).softmax(1)
    pull = temperature**2 * F.kl_div(student, teacher, reduction="none").sum(1)
    if tolerance is not None:
        pull = tolerance * torch.log(1 + pull / tolerance)
    same_class = (output.softmax(1) * past.softmax(1)).sum(1)
    return pull + agreement * torch.log(1 + (1 - same_class) / 0.2)


class Reference:
    """Algorithm 1 on a deep copy of the model, or on a list of each sample's outputs."""

    def __init__(self, optimizer, model, method, **settings):
        self.optimizer, self.model, self.method = optimizer, model, method
        self.memory = settings.get("memory")
        self.warmup = settings.get("warmup", 0)
        self.kappa, self.norm = settings.get("kappa", 2.0), settings.get("norm", "l1")
        self.temperature = settings.get("temperature", 3.0)
        self.tolerance, self.agreement = (
            settings.get("tolerance", 0.1),
            settings.get("agreement", 0),
        )
        if method == "retro":
            self.weight, self.decay = settings.get("weight", 0.1), 0.0
            self.period = settings.get("period", 50)
        else:
            self.weight, self.period = settings.get("weight", 1.0), 1
            self.decay = settings.get("decay", 0.5 if self.memory else None)
        self.step_number = 1
        self.past = None
        self.visits, self.waiting = {}, []

    def term(self, output, labels, forward, index=None):
        if self.memory and torch.is_grad_enabled():
            self.waiting += zip(index.tolist(), output.detach().clone(), strict=True)
        if self.step_number <= self.warmup:
            return output.new_zeros(())
        if self.memory:
            seen = torch.tensor([i in self.visits for i in index.tolist()]).to(output)
            past = torch.stack([self._remembered(i, output[0]) for i in index.tolist()])
        else:
            with torch.no_grad():
                past, seen = forward((self.past or copy.deepcopy(self.model)).eval()), 1
        if self.method == "retro":
            values = retrospective(output, past, labels, self.kappa, self.norm)
        else:
            values = distillation(output, past, self.temperature, self.tolerance, self.agreement)
        return self.weight * (values * seen).mean()

    def step(self, closure=None):
        if self.memory:
            for i in {i for i, _ in self.waiting}:
                rows = [row for j, row in self.waiting if j == i and row.isfinite().all()]
                if rows:
                    self.visits.setdefault(i, []).append(torch.stack(rows).mean(0))
        elif self.past is None or (self.period and self.step_number % self.period == 0):
            old, self.past = self.past or self.model, copy.deepcopy(self.model)
            growing = min(1 - 9 / (self.step_number + 9), 0.999)
            decay = growing if self.decay is None else self.decay
            for mixed, kept in zip(self.past.parameters(), old.parameters(), strict=True):
                mixed.data = decay * kept.data + (1 - decay) * mixed.data
        self.optimizer.step(closure)
        self.step_number += 1
        self.waiting = []

    def train_on(self, *batches):
        """One step, with the gradient averaged over the batches."""
        self.optimizer.zero_grad()
        for index, x, y in batches:
            output = self.model(x)
            loss = F.cross_entropy(output, y) + self.term(output, y, lambda net, x=x: net(x), index)
            (loss / len(batches)).backward()
        self.step()

    def _remembered(self, i, like):
        """An average from zero, divided by the weight that it has gathered."""
        average = torch.zeros_like(like)
        visits = self.visits.get(i, [])
        for row in visits:
            average = self.decay * average + (1 - self.decay) * row.to(like)
        return average / (1 - self.decay ** len(visits)) if visits else average


class ClassReference(Reference):
    """The class memory: a dict of each class's centred logits, accuracy and samples so far."""

    def __init__(self, optimizer, model, method, **settings):
        own = {"weight": 1.0, "temperature": 8.0, "tolerance": None, "decay": None}
        super().__init__(optimizer, model, method, **own | settings)
        self.classes = {}

    def term(self, output, labels, forward=None, index=None):
        shares = labels if labels.is_floating_point() else F.one_hot(labels, output.shape[1])
        shares = shares.to(output)
        if torch.is_grad_enabled():
            self.waiting += zip(shares, output.detach().clone(), strict=True)
        if self.step_number <= self.warmup or not self.classes:
            return output.new_zeros(())
        past = sum(shares[:, [c]] * logits for c, (logits, _, _) in self.classes.items())
        likelihood = F.kl_div(output.log_softmax(1), shares, reduction="none").sum(1).neg().exp()
        shares = F.one_hot(shares.argmax(1), output.shape[1]).to(output)
        accuracy, low_accuracy = self.own_and_tenth_percentile(shares, 1)
        samples, few_samples = self.own_and_tenth_percentile(shares, 2)
        fit, rarity = accuracy.clamp(max=low_accuracy), (few_samples / samples).clamp(max=1)
        pull = distillation(output, past, self.temperature, self.tolerance, self.agreement)
        margin = torch.log(1 + 4 * (1 - likelihood))
        return self.weight * (fit**2 * rarity * (0.5 * pull + 1.5 * margin)).mean()

    def own_and_tenth_percentile(self, shares, field):
        ranked = sorted(entry[field] for entry in self.classes.values())
        own = sum(shares[:, c] * entry[field] for c, entry in self.classes.items())
        return own, ranked[(len(ranked) - 1) // 10]

    def step(self, closure=None):
        batch = [(y - y.min(), row) for y, row in self.waiting if row.isfinite().all()]
        for c in {c for shares, _ in batch for c in shares.nonzero().flatten().tolist()}:
            logits, accuracy, before = self.classes.get(c, (0, 0, 0))
            n = sum(shares[c] for shares, _ in batch)
            mean = sum(shares[c] * (row - row.mean()) for shares, row in batch) / n
            right = sum(shares[c] * (row.argmax() == shares.argmax()) for shares, row in batch) / n
            gain = n / (n + 10 + 0.05 * before) if self.decay is None else 1 - self.decay
            moved = logits + gain * (mean - logits), accuracy + gain * (right - accuracy)
            self.classes[c] = (*moved, before + n)
        self.optimizer.step(closure)
        self.step_number += 1
        self.waiting = []
