"""Training settings that tests share."""

# The low recall makes a run switch to sparse attention after its fourth step.
SETTINGS = {
    "model": "tiny",
    "steps": 6,
    "warm_up_steps": 2,
    "compile": False,
    "data": {"sizes": [(48, 64)]},
    "attention": {"keep": 0.25, "recall": 0.3},
}
