"""Differential-evolution MCMC for slow simulators that have no gradients."""

from demetropolis import diagnostics, noise, testing
from demetropolis.core.criterion import StoppingCriterion, Verdict
from demetropolis.core.donors import Donors
from demetropolis.core.errors import (
    CheckpointError,
    ConvergenceWarning,
    ModelWarning,
    OutOfBudget,
    SamplingError,
    WorkerError,
)
from demetropolis.core.program_errors import ProgramError
from demetropolis.core.proposal import ChainProposal, Proposal
from demetropolis.core.run import Run
from demetropolis.core.sampler import AdaptiveState, PhasedSampler, Sampler, phases_of
from demetropolis.core.stage import ArchiveState, Population, Tuning, Warmup, WarmupStage
from demetropolis.core.state import State, Transition
from demetropolis.core.target import Coordinates, Target
from demetropolis.core.wrapper import Wrapper, phases_through
from demetropolis.density.fit import fit_shape
from demetropolis.density.student_mixture import Shape
from demetropolis.ensemble.archive import Archive
from demetropolis.ensemble.ensemble import Ensemble
from demetropolis.ensemble.tempering import Tempering
from demetropolis.evaluation.log_view import EvaluationLog
from demetropolis.evidence import Evidence, log_evidence
from demetropolis.external.program import ExternalProgram
from demetropolis.model import Fixed, Integer, Model, Real, SimulatorModel
from demetropolis.moves.adaptive_metropolis import AdaptiveMetropolis
from demetropolis.moves.block import Block
from demetropolis.moves.crank_nicolson import CrankNicolson
from demetropolis.moves.delayed_acceptance import DelayedAcceptance
from demetropolis.moves.differential_evolution import DifferentialEvolution
from demetropolis.moves.emulated_independence import EmulatedIndependence
from demetropolis.moves.fitted import FittedProposal
from demetropolis.moves.independence import Independence
from demetropolis.moves.multiple_try import MultipleTry
from demetropolis.moves.random_walk import RandomWalk
from demetropolis.moves.scheme import Scheme
from demetropolis.moves.snooker import Snooker
from demetropolis.moves.subspace import Subspace
from demetropolis.optimize.basins import Mode
from demetropolis.output.combine import combine
from demetropolis.output.load import load
from demetropolis.output.result import Result
from demetropolis.output.summary import Summary
from demetropolis.presets import auto, demc, demc_zs, dream, dream_zs, emulated, mt_dream_zs
from demetropolis.sampling import Steps, sample, steps
from demetropolis.stopping.converged import Converged
from demetropolis.stopping.coverage import Coverage
from demetropolis.stopping.ess import ESS
from demetropolis.stopping.geweke import Geweke
from demetropolis.stopping.limits import MaxEvaluations, MaxIterations, MaxTime
from demetropolis.stopping.mcse import MCSE
from demetropolis.stopping.rhat import RHat
from demetropolis.stopping.series import Series
from demetropolis.stopping.settled import Settled
from demetropolis.stopping.statistical import Finding, StatisticalRule
from demetropolis.warmup.adaptation import Rounds
from demetropolis.warmup.annealing import Annealing
from demetropolis.warmup.emulation import Emulation
from demetropolis.warmup.mode_search import Scout
from demetropolis.warmup.outliers import OutlierCheck, StuckCheck

__all__ = [
    "ESS",
    "MCSE",
    "AdaptiveMetropolis",
    "AdaptiveState",
    "Annealing",
    "Archive",
    "ArchiveState",
    "Block",
    "ChainProposal",
    "CheckpointError",
    "Converged",
    "ConvergenceWarning",
    "Coordinates",
    "Coverage",
    "CrankNicolson",
    "DelayedAcceptance",
    "DifferentialEvolution",
    "Donors",
    "EmulatedIndependence",
    "Emulation",
    "Ensemble",
    "EvaluationLog",
    "Evidence",
    "ExternalProgram",
    "Finding",
    "FittedProposal",
    "Fixed",
    "Geweke",
    "Independence",
    "Integer",
    "MaxEvaluations",
    "MaxIterations",
    "MaxTime",
    "Mode",
    "Model",
    "ModelWarning",
    "MultipleTry",
    "OutOfBudget",
    "OutlierCheck",
    "PhasedSampler",
    "Population",
    "ProgramError",
    "Proposal",
    "RHat",
    "RandomWalk",
    "Real",
    "Result",
    "Rounds",
    "Run",
    "Sampler",
    "SamplingError",
    "Scheme",
    "Scout",
    "Series",
    "Settled",
    "Shape",
    "SimulatorModel",
    "Snooker",
    "State",
    "StatisticalRule",
    "Steps",
    "StoppingCriterion",
    "StuckCheck",
    "Subspace",
    "Summary",
    "Target",
    "Tempering",
    "Transition",
    "Tuning",
    "Verdict",
    "Warmup",
    "WarmupStage",
    "WorkerError",
    "Wrapper",
    "auto",
    "combine",
    "demc",
    "demc_zs",
    "diagnostics",
    "dream",
    "dream_zs",
    "emulated",
    "fit_shape",
    "load",
    "log_evidence",
    "mt_dream_zs",
    "noise",
    "phases_of",
    "phases_through",
    "sample",
    "steps",
    "testing",
]
