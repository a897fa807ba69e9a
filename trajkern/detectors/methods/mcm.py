"""Maximum concept matching compares an image's embedding with those of the classes' names, as CLIP gives them."""

from torch import Tensor

from trajkern.core.activations import Activations
from trajkern.core.checks import check_choice, check_positive
from trajkern.core.errors import MissingInputError
from trajkern.detectors.framework import Batch, Detector, Fitting, register, stored
from trajkern.detectors.framework.batch import layout_of
from trajkern.detectors.framework.given_array import GivenArray, given_array
from trajkern.detectors.methods.softmax import max_softmax
from trajkern.trajectory import unit

_FIELDS = ("features", "logits")


@register("mcm")
class ConceptMatching(Detector):
    """Scores the largest softmax probability of the cosines between the input's embedding and the texts'.

    Args:
        text_embeddings: A row for each class, as an array or the path of an .npy file. It must be given.
        temperature: What the cosines are divided by.
        embedding: Whether the input's embedding is the "features", or the "logits", which the output of a tower's last
            projection counts as. None means the one that is as wide as the texts'.
    """

    needs = ("features",)
    required_settings = ("text_embeddings",)
    condition = "it needs text_embeddings, one for each class, from the text tower that goes with the model"

    text_embeddings: GivenArray | None = None
    temperature: float = 1.0
    embedding: str | None = None

    field: str = stored(default="features")
    concepts: Tensor = stored()

    def check_settings(self) -> None:
        vars(self)["text_embeddings"] = given_array("text_embeddings", self.text_embeddings, ("classes", "width"))
        if self.text_embeddings is not None and len(self.text_embeddings.values) < 2:
            raise ValueError("text_embeddings must have two rows or more: with one, every score is 1")
        check_positive("temperature", self.temperature)
        check_choice("embedding", self.embedding, (None, *_FIELDS))

    def requirements(self) -> set[str]:
        return {self.embedding or self.field}

    def adapt(self, first: Activations) -> None:
        width = self.text_embeddings and self.text_embeddings.values.shape[1]
        self._widths = layout_of(first, [self.embedding] if self.embedding else _FIELDS)
        self._matching = [name for name, widths in self._widths.items() if widths == [width]]
        self.field = next(iter(self._matching), self.embedding or "features")

    def resume_from(self, fitted: "ConceptMatching") -> None:
        self.field, self._matching = fitted.field, [fitted.field]

    def start(self, fitting: Fitting) -> None:
        self.check_required_settings()
        assert self.text_embeddings is not None
        texts = self.text_embeddings.values
        if fitting.head_is_fitted and self._matching != ["features"] and self.embedding != "features":
            raise MissingInputError(
                "mcm needs the model's own output as the embedding, but a head was fitted in its place: pass "
                "fit_head=False or no labels, or else embedding='features' if that is where the embedding is"
            )
        if not self._matching:
            found = " and ".join(f"the {name} have {widths[0]}" for name, widths in self._widths.items() if widths)
            raise MissingInputError(f"mcm's text_embeddings have {texts.shape[1]} columns, but {found}")
        if len(self._matching) > 1:
            raise MissingInputError(
                "the features and the logits are both as wide as mcm's text_embeddings: pass embedding='logits' if "
                "the model ends in its projection, or else embedding='features'"
            )
        self.concepts = unit(texts).to(fitting.device)

    def evaluate(self, batch: Batch) -> Tensor:
        embeddings = batch.unit_features if self.field == "features" else unit(batch.logits)
        return max_softmax(embeddings.float() @ self.concepts.T, self.temperature)
