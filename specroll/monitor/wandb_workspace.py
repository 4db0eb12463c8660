"""A wandb workspace view of specroll's metrics."""

from typing import Any

from rollout.metrics import (
    EPISODES_PATTERN,
    FAILED_EPISODES_PATTERN,
    HELD_OUT_REWARD_PATTERN,
    STEP_KEY,
)
from specroll.errors import ConfigError
from specroll.monitor.ledger import (
    BREAK_EVEN_KEY,
    GPU_HOURS_KEY,
    NET_KEY,
    OVERHEAD_KEY,
    SAVED_KEY,
    TOTAL_KEY,
)

_PLOTS: dict[str, dict[str, str | list[str]]] = {
    "Time saved": {
        "Net seconds saved so far": [TOTAL_KEY],
        "Net GPU hours saved so far": [GPU_HOURS_KEY],
        "Seconds saved and spent per iteration": [NET_KEY, SAVED_KEY, OVERHEAD_KEY],
        "Broke even in iteration": [BREAK_EVEN_KEY],
        "Speed-up of rollouts": ["spec/estimated_speedup"],
    },
    "Speculation": {
        "Accept length: live, probe and expected": [
            "spec/accept_length",
            "spec/accept_length_min",
            "spec/probe_accept_length",
            "spec/expected_accept_length",
        ],
        "Acceptance by draft position": "spec/accept_rate_pos/.*",
        "Accept length by engine": "engine/[0-9]+/spec/accept_length",
        "Alarms and repairs": ["health/alarms", "health/open_alarms", "health/repairs"],
    },
    "Policy": {
        "Reward and its spread": ["rollout/reward", "rollout/reward_std"],
        "Held-out reward": f"{HELD_OUT_REWARD_PATTERN}$",
        "Scores": f"{EPISODES_PATTERN}/scores/.*",
        "Response length": f"{EPISODES_PATTERN}/response_length",
        "Failed episodes": FAILED_EPISODES_PATTERN,
        "Turns": ["rollout/turns"],
        "Truncated episodes and equal groups": [
            "rollout/truncated_share",
            "rollout/equal_groups_share",
        ],
        "Log-prob gap": ["train/logprob_gap"],
        "Sampling bias": ["train/sampling_bias"],
    },
    "Tools": {
        "Valid tool calls": ["tools/valid_call_rate"],
        "Calls and errors": "tools/.*/(calls|errors)",
        "Seconds per call": "tools/.*/mean_s",
    },
    "Draft": {
        "Loss": ["draft/loss"],
        "Lag": ["draft/lag"],
        "Vocabulary coverage": ["draft/vocab_coverage"],
    },
    "Time": {
        "Seconds per iteration": "time/.*",
        "Tokens per second": ["rollout/tokens_per_s"],
        "Pause": ["sync/pause_s"],
    },
}


def workspace(entity: str, project: str) -> Any:
    """Builds the view. Call its `save` method to add it to the project."""
    from wandb_workspaces.reports.v2 import LinePlot, WeavePanelSummaryTable
    from wandb_workspaces.workspaces import Section, Workspace, WorkspaceSettings

    def plot(title: str, keys: str | list[str]) -> Any:
        if isinstance(keys, str):
            return LinePlot(title=title, x=STEP_KEY, metric_regex=keys)
        return LinePlot(title=title, x=STEP_KEY, y=keys)

    sections = [
        Section(name=name, panels=[plot(*entry) for entry in plots.items()], is_open=True)
        for name, plots in _PLOTS.items()
    ]
    episodes = WeavePanelSummaryTable(table_name="tables/episodes")
    sections.append(Section(name="Episodes", panels=[episodes], is_open=True))
    settings = WorkspaceSettings(x_axis=STEP_KEY)
    return Workspace(
        entity=entity,
        project=project,
        name="specroll",
        sections=sections,
        settings=settings,
        auto_generate_panels=True,  # for the user's own metrics
    )


def save_workspace(project: str) -> str:
    """Adds the view to the project `ENTITY/PROJECT`, and returns its URL."""
    entity, _, name = project.partition("/")
    if not (entity and name):
        raise ConfigError(f"Write {project} as ENTITY/PROJECT, as in the project's URL.")
    try:
        return str(workspace(entity, name).save().url)
    except ImportError:
        raise ConfigError("This needs `pip install wandb-workspaces`.") from None
    except Exception as error:  # the client passes on its HTTP library's errors too
        raise OSError(f"wandb did not save the view ({error}). Check `wandb login`.") from None
