"""Print docs/options.md, from the options' own declarations."""

from paceline.config.launch import LaunchOptions
from paceline.config.options import default_text, flag, groups_of, options_of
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
commands = {"train": TrainConfig, "launch": LaunchOptions}
for command, title, group in [
    (name, *part) for name, config in commands.items() for part in groups_of(config)
]:
    print(f"\n## `{command}`: {title}\n\n| Flag | Default | Meaning |\n|---|---|---|")
    for name, spec in options_of(group).items():
        names = ", ".join([flag(name), *spec.aliases])
        print(
            f"| `{cell(f'{names} {spec.kind.metavar}')}` | {cell(default_text(group, name))} | {cell(spec.help)} |"
        )
