"""The figure that the learning benchmarks share."""

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator
from scipy.stats import sem


def reward_plot(title, iterations, curves):
    """Each of `curves` has a row for each independent sample, and a column for each iteration."""
    figure = Figure(figsize=(5, 3.2), dpi=120, layout="constrained")
    axes = figure.subplots()
    for name, samples in curves.items():
        mean, error = samples.mean(0), 2 * sem(samples)
        axes.plot(iterations, mean, marker=".", label=name)
        axes.fill_between(iterations, mean - error, mean + error, alpha=0.2)
    axes.set(title=title, xlabel="iteration", ylabel="reward, ± 2 standard errors", ylim=(0, 1.02))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False, loc="upper left")
    return figure
