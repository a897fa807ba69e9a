"""Makes the key under which a detector's results are cached. It survives the renaming or moving of a class."""

from collections.abc import Iterable

from trajkern.detectors.framework.component import Component
from trajkern.detectors.framework.graph import all_components
from trajkern.study.config.digests import digest

# Caches of release 0.1.0 name each kind by the class that it then had. These are only text now, and must never change.
_RELEASED_CLASSES = """
    adascale=adascale.AdaScale feature-shift=adascale.FeatureShift ats=ats.AdaptiveTemperature fusion=fusion.Fusion
    gated-shortfall=default.GatedShortfall gated-surprise=default.GatedSurprise gram=gram.Gram klm=klm.KlMatching
    feature-moments=gaussians.FeatureMoments gaussians=gaussians.Gaussians shortfall=shortfall.Shortfall
    fdbd=geometry.DecisionBoundaries gradnorm=geometry.GradNorm nci=geometry.NeuralCollapse odin=odin.Odin
    feature-mean=head.FeatureMean linear-head=head.LinearHead feature-bank=knn.FeatureBank knn=knn.Knn
    ebo=logits.Energy gen=logits.GeneralisedEntropy mls=logits.MaxLogit msp=logits.MaxSoftmax
    mds=mahalanobis.Mds mdspp=mahalanobis.MdsPlusPlus rmds=mahalanobis.RelativeMds xmds=xmds.XMahalanobis
    rmdspp=mahalanobis.RelativeMdsPlusPlus guide-bank=nnguide.GuideBank nnguide=nnguide.NnGuide
    ash=shaping.Ash dice=shaping.Dice react=shaping.ReAct scale=shaping.Scale
    patterns=she.Patterns she=she.HopfieldEnergy tempscale=tempscale.TemperatureScaling
    trajectory=surprise.Trajectory transitions=surprise.Transitions
    principal-axes=vim.PrincipalAxes vim=vim.VirtualLogit
"""
_RELEASED_PATHS = dict(pair.split("=") for pair in _RELEASED_CLASSES.split())


def detectors_key(detectors: Iterable[Component]) -> str:
    """Returns a hash of the kind and settings of each detector, and of every component that it uses."""
    return digest([_as_text(each.identity()) for detector in detectors for each in all_components([detector])])


def _as_text(value: object) -> str:
    """Returns `repr(value)`, but with trajkern's classes named by their kinds. A user's class keeps its own name."""
    if type(value) is tuple:
        return f"({', '.join(map(_as_text, value))}{',' * (len(value) == 1)})"
    if isinstance(value, type) and value.__module__.startswith("trajkern.") and (kind := vars(value).get("kind")):
        return f"<class 'trajkern.detectors.{_RELEASED_PATHS.get(kind, kind)}'>"
    return repr(value)
