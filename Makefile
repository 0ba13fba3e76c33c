PYTHON ?= python3
BIN := .venv/bin
INSTALLED := .venv/.installed
REQUIREMENTS := training/orchestrator_training/requirements
SKYPILOT := 0.14.1

.PHONY: install demo test test-quick skypilot llama-cpp lm-eval test-slurm test-live test-unsloth test-gpu container-base lint docs constraints model-tables

install: $(INSTALLED)

$(INSTALLED): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Python 3.11 or newer is needed: make PYTHON=python3.11")'
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet --constraint constraints.txt --editable '.[train,dev]'
	@touch $@

# On the bundled prices, so that it runs the same way everywhere. ORCHESTRATE_OFFLINE=0 asks for live ones.
ORCHESTRATE_OFFLINE ?= 1
demo: install
	ORCHESTRATE_OFFLINE=$(ORCHESTRATE_OFFLINE) $(BIN)/orchestrate launch tasks/quickstart.yaml --rehearse --preempt-at 12

# Three workers keep two cores busy, since many tests wait for other processes.
test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

test-quick: install
	$(BIN)/pytest --numprocesses 2 --dist worksteal -m 'not slow' $(ARGS)

# This one needs an NVIDIA GPU, and no network.
test-gpu: install
	$(BIN)/python -m tests.gpu.checklist $(ARGS)

# This one installs Unsloth's environment, which is about 7 GB.
test-unsloth: install
	$(BIN)/uv venv --quiet --allow-existing --python 3.11 .cache/unsloth
	$(BIN)/uv pip install --quiet --python .cache/unsloth --requirements $(REQUIREMENTS)/unsloth.txt \
		--excludes $(REQUIREMENTS)/excluded.txt
	ORCHESTRATE_UNSLOTH_PYTHON=$(CURDIR)/.cache/unsloth/bin/python $(BIN)/pytest tests/end_to_end/test_unsloth.py

# The real lm-evaluation-harness, for the tests of evaluation.tasks.
lm-eval: .cache/lm-eval/.installed

.cache/lm-eval/.installed: $(REQUIREMENTS)/lm-eval.txt | install
	$(BIN)/uv pip install --quiet --python $(BIN)/python --target .cache/lm-eval --no-deps --requirements $<
	@touch $@

# The real SkyPilot, for the tests of that provider.
skypilot: .cache/skypilot/.installed

.cache/skypilot/.installed: | install
	$(BIN)/uv venv --quiet --clear --seed --python $(BIN)/python .cache/skypilot
	$(BIN)/uv pip install --quiet --compile-bytecode --python .cache/skypilot 'skypilot[aws,slurm]==$(SKYPILOT)'
	@touch $@

# llama.cpp's pinned converter, and the real model that the tests convert with it.
llama-cpp: install
	$(BIN)/python -m orchestrator_training.export.llama_cpp .cache/llama
	test -f .cache/smollm2/model.safetensors || $(BIN)/hf download --quiet HuggingFaceTB/SmolLM2-135M-Instruct \
		config.json generation_config.json tokenizer.json tokenizer_config.json model.safetensors --local-dir .cache/smollm2

# This one starts a Slurm of two nodes. tests/slurm/lab.sh says what it needs.
test-slurm: install skypilot
	test -d .cache/slurm-wheels || \
		$(BIN)/pip wheel --quiet --wheel-dir .cache/slurm-wheels 'skypilot[slurm,remote]==$(SKYPILOT)' pip setuptools wheel
	tests/slurm/lab.sh $(BIN)/pytest --capture=no tests/slurm $(ARGS)

# This one spends money. See docs/reference/providers.md.
test-live: install
	@test -n "$(PROVIDER)" || { echo "Name a provider: make test-live PROVIDER=aws"; exit 2; }
	$(BIN)/python tests/live.py $(PROVIDER) $(ARGS)

# A Debian with Python, for the container tests to build on without a registry. It needs root and debootstrap.
container-base: .cache/container-base.tar

.cache/container-base.tar:
	rm -rf .cache/rootfs && mkdir -p .cache
	debootstrap --variant=minbase --include=python3,python3-venv,ca-certificates bookworm .cache/rootfs >/dev/null
	tar --create --file $@.partial --directory .cache/rootfs . && mv $@.partial $@
	rm -rf .cache/rootfs

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

docs: install
	$(BIN)/orchestrate schema > tasks/job.schema.json
	$(BIN)/python docs/job_reference.py
	$(BIN)/python docs/provider_table.py
	$(BIN)/python -m docs.family_table

# Pins what is in .venv, and from that what machines and a hosted controller install. Build labels such as +cpu are
# dropped, and so are torch's CUDA packages, so that the pins hold on every platform and driver.
AGENT_NEEDS := boto3 huggingface_hub psutil pydantic pynacl ruamel.yaml
TRAINER_NEEDS := $(AGENT_NEEDS) accelerate bitsandbytes datasets math-verify peft tensorboard torch transformers trl
LM_EVAL := lm-eval==0.4.13
UNSLOTH := unsloth==2026.10.9
COMPILE := $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 \
	--python-platform x86_64-manylinux_2_31 --excludes $(REQUIREMENTS)/excluded.txt -
NO_CUDA := grep -Ev '^(cuda-|nvidia-|setuptools=|triton=)'
constraints: llama-cpp
	$(BIN)/pip list --format freeze --exclude-editable --exclude pip --exclude setuptools | sed 's/+.*//' > constraints.txt
	$(BIN)/python training/library_table.py > orchestrator/planning/checks/libraries.json
	$(BIN)/python training/converter_table.py .cache/llama > orchestrator/planning/checks/converter.json
	echo pyarrow | $(BIN)/uv pip compile --quiet --no-header --no-annotate --python-version 3.11 --only-binary :all: \
		--python-platform aarch64-manylinux_2_34 --constraints constraints.txt pyproject.toml - > orchestrator/daemon/requirements.txt
	printf '%s\n' $(AGENT_NEEDS) | $(COMPILE) --constraints constraints.txt > $(REQUIREMENTS)/agent.txt
	printf '%s\n' $(TRAINER_NEEDS) | $(COMPILE) --constraints constraints.txt | $(NO_CUDA) > $(REQUIREMENTS)/trl.txt
	{ printf '%s\n' $(TRAINER_NEEDS) 'trl[vllm]'; grep -E '^(accelerate|peft|torch|transformers|trl)=' constraints.txt; } \
		| $(COMPILE) | $(NO_CUDA) > $(REQUIREMENTS)/trl-vllm.txt
	echo $(LM_EVAL) | $(COMPILE) --constraints constraints.txt | $(NO_CUDA) \
		| grep -vxFf $(REQUIREMENTS)/trl.txt > $(REQUIREMENTS)/lm-eval.txt
	$(MAKE) lm-eval
	PYTHONPATH=.cache/lm-eval $(BIN)/python training/harness_table.py > orchestrator/job/harness_tasks.json.gz
	printf '%s\n' $(TRAINER_NEEDS) $(UNSLOTH) | $(COMPILE) | $(NO_CUDA) > $(REQUIREMENTS)/unsloth.txt
	printf '%s\n' $(TRAINER_NEEDS) $(UNSLOTH) 'trl[vllm]' vllm-bnb-plugin \
		| $(COMPILE) | $(NO_CUDA) > $(REQUIREMENTS)/unsloth-vllm.txt
	echo fla-core | $(COMPILE) --only-binary :all: | grep -v '^packaging=' > $(REQUIREMENTS)/fla.txt
	echo timm | $(COMPILE) --constraints constraints.txt | grep -E '^(timm|torchvision)=' > $(REQUIREMENTS)/timm.txt
	$(MAKE) model-tables

# Unsloth's older transformers is put in front of the one in .venv.
model-tables: install
	HF_HUB_OFFLINE=1 $(BIN)/python training/model_table.py trl > orchestrator/model/support_trl.json
	rm -rf .cache/older && grep -E '^(huggingface-hub|httpx|httpcore|certifi|tokenizers|transformers)=' $(REQUIREMENTS)/unsloth.txt \
		| $(BIN)/uv pip install --quiet --python $(BIN)/python --no-deps --target .cache/older --requirements -
	HF_HUB_OFFLINE=1 PYTHONPATH=.cache/older $(BIN)/python training/model_table.py unsloth > orchestrator/model/support_unsloth.json
