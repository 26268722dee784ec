"""Print docs/options.md, from the options' own declarations."""

from paceline.config.eval import EvalConfig
from paceline.config.export import ExportConfig
from paceline.config.launch import LaunchOptions
from paceline.config.options import FLAG, default_text, flag, groups_of, options_of
from paceline.config.pack import PackConfig
from paceline.config.predict import PredictConfig
from paceline.config.report import ReportOptions
from paceline.config.train import TrainConfig

INTRODUCTION = """# Options

`make docs` writes this page from the code. `paceline COMMAND --help` lists the options of every command.

Each option of `train` is also a key in a TOML file for `--config`, at the top level, with `-` or `_`:

```toml
data_train = "train.rec"
image_shape = [3, 224, 224]
lr_schedule = "cosine"
```

Flags beat the file, and the file beats the recipe. Relative paths count from the current folder. A run's own
`config.toml` is such a file. An option that could have no effect is refused, unless it comes from the file and
a flag made it so: then it is dropped. A flag that replaces the file's data, network or input size also drops
the file's values that follow from them, such as `num_examples` and `num_layers`."""


def cell(text):
    return text.replace("|", "\\|").replace("*", "\\*").replace("$", "\\$")


print(INTRODUCTION)
commands = {
    "train": TrainConfig,
    "launch": LaunchOptions,
    "pack": PackConfig,
    "eval": EvalConfig,
    "predict": PredictConfig,
    "export": ExportConfig,
    "report": ReportOptions,
}
for command, title, group in [
    (name, *part) for name, config in commands.items() for part in groups_of(config)
]:
    print(f"\n## `{command}`: {title}\n\n| Flag | Default | Meaning |\n|---|---|---|")
    for name, spec in options_of(group).items():
        names = f"{', '.join([flag(name), *spec.aliases])} {spec.kind.metavar}".strip()
        default = "" if spec.kind is FLAG else default_text(group, name)
        print(
            f"| `{cell(name.upper() if spec.positional else names)}` | {cell(default)} | {cell(spec.help)} |"
        )
