EVALPIPE ?= evalpipe
SPEC ?= configs/rag.yaml
SWEEP ?= target.params.sentences=1,2,3

.PHONY: eval sweep plan

# The gate for CI: it fails if a gate does. Add overrides with ARGS="model=openai/gpt-6-luna".
eval:
	$(EVALPIPE) run $(SPEC) $(ARGS) --junit outputs/junit.xml --markdown outputs/summary.md

# A sweep is for looking, so a run that misses a gate (exit 1) does not fail the target.
sweep:
	$(EVALPIPE) run $(SPEC) $(SWEEP) $(ARGS) || test $$? -eq 1

plan:
	$(EVALPIPE) plan $(SPEC) $(ARGS)
