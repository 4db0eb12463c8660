"""A wandb workspace view of specroll's metrics."""

from typing import Any

from rollout.metrics import STEP_KEY

_PLOTS: dict[str, dict[str, str | list[str]]] = {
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
        "Held-out reward": "eval/[^/]+/reward$",
        "Scores": "(rollout|eval/[^/]+)/scores/.*",
        "Response length": "(rollout|eval/[^/]+)/response_length",
        "Failed episodes": "(rollout|eval/[^/]+)/failed_episodes",
        "Turns": ["rollout/turns"],
        "Truncated episodes and equal groups": [
            "rollout/truncated_share",
            "rollout/equal_groups_share",
        ],
        "Log-prob gap": ["train/logprob_gap"],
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
