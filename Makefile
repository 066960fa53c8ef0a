PYTHON ?= python3
BIN := .venv/bin
DEMO_PACKAGES := neurologic_ltl ilm lewis promptgating
CONSTRAINT_FILES := $(DEMO_PACKAGES:%=packages/%/constraints.txt)
ENV_LIST := install,$(ENV)
TOX_SELECTION := $(if $(filter full,$(ENV)),-m full,$(if $(ENV),-e "$(ENV_LIST)"))

.PHONY: demo test wheels

# Without bytecode, each command would compile torch again if PYTHONDONTWRITEBYTECODE is set.
demo: export PYTHONDONTWRITEBYTECODE :=
demo: $(BIN)/tox
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(CONSTRAINT_FILES:%=--constraint %) \
		--editable ./shared $(DEMO_PACKAGES:%=--editable ./packages/%)
	$(BIN)/neurologic generate "The chef" \
		--constraint 'garlic & (pan | skillet) & !butter & (!serve U boil)'
	$(BIN)/ilm infill "The council voted to ___, although engineers had warned against it."
	$(BIN)/lewis transfer "The soup was cold and the staff were rude." --to positive
	$(BIN)/promptgating generate "Last night" --plugin positive --plugin past --keywords "pizza,friends"

test: $(BIN)/tox
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/tox run-parallel --parallel-no-spinner --parallel auto \
		$(TOX_SELECTION) -- $(ARGS)

# Wheels that install without the checkout: pip install dist/*.whl
wheels: $(BIN)/pip
	STEERTEXT_RELEASE=1 $(BIN)/pip wheel --quiet --no-deps --wheel-dir dist ./shared ./packages/*

$(BIN)/pip:
	$(PYTHON) -m venv .venv

# tox-uv also installs uv.
$(BIN)/tox: Makefile | $(BIN)/pip
	$(BIN)/pip install --quiet "tox>=4.73,<5" "tox-uv>=1.41,<2"
	touch $@
