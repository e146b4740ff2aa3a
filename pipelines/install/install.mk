# Installing and packaging. The Makefile includes this.
#
# PREFIX=folder   where it is to be used from; /usr/local. Nothing records it, so the tree may be moved afterwards
# DESTDIR=folder  is put before that, to stage a package

PREFIX ?= /usr/local
VERSION := $(shell sed -n 's/.*LMPIPE_VERSION "\(.*\)"/\1/p' lib/base/tool.h)

INTO = $(DESTDIR)$(PREFIX)
SCRIPTS := $(filter-out %/setup.sh,$(wildcard pipelines/*.sh pipelines/*.py))
SCRIPT_DATA := $(wildcard pipelines/*.bash pipelines/*.txt pipelines/*/*.conf)
COMPLETIONS := $(addprefix share/bash-completion/completions/,$(notdir $(TOOLS)))
BUILT_FILES := $(patsubst $(BUILD)/%,%,$(TOOLS) $(MANUAL))
MODULES := lib/lmpipe/cuda.so lib/lmpipe/mpi.so
DOCUMENTS := README.md lib/text/gpt2/NOTICE

.PHONY: install uninstall dist deb

# Under sudo, nvcc may not be found, so a module goes along if any earlier make has built it.
install: all
	@set -e; \
	for file in $(BUILT_FILES); do \
	    case $$file in bin/*) mode=755 ;; *) mode=644 ;; esac; install -D -m $$mode $(BUILD)/$$file "$(INTO)/$$file"; done; \
	for file in $(MODULES); do \
	    if [ -e $(BUILD)/$$file ]; then install -D -m 644 $(BUILD)/$$file "$(INTO)/$$file"; else rm -f "$(INTO)/$$file"; fi; done; \
	for file in $(SCRIPTS); do install -D -m 755 $$file "$(INTO)/share/lmpipe/$$file"; done; \
	for file in $(SCRIPT_DATA); do install -D -m 644 $$file "$(INTO)/share/lmpipe/$$file"; done; \
	for file in $(COMPLETIONS); do install -D -m 644 pipelines/install/completion.bash "$(INTO)/$$file"; done
	@install -D -m 644 -t "$(INTO)/share/doc/lmpipe" $(DOCUMENTS)
	@echo "installed lmpipe $(VERSION) in $(INTO)"

# Only our own files go, and those of our folders that are then empty.
uninstall:
	@cd "$(INTO)" && rm -f $(BUILT_FILES) $(MODULES) $(COMPLETIONS) $(addprefix share/lmpipe/,$(SCRIPTS) $(SCRIPT_DATA)) \
	    $(addprefix share/doc/lmpipe/,$(notdir $(DOCUMENTS))) && \
	for folder in lib/lmpipe share/lmpipe share/doc/lmpipe; do [ ! -d $$folder ] || find $$folder -type d -empty -delete; done
	@echo "removed lmpipe from $(INTO)"

dist:
	@mkdir -p $(BUILD)
	@git diff --quiet HEAD || echo "the tarball is of the last commit, without the changes since" >&2
	@git archive --prefix=lmpipe-$(VERSION)/ --output=$(BUILD)/lmpipe-$(VERSION).tar.gz HEAD
	@echo $(BUILD)/lmpipe-$(VERSION).tar.gz

deb:
	@pipelines/setup.sh build package
	@rm -rf $(BUILD)/deb
	@$(MAKE) $(JOBS) install DESTDIR=$(BUILD)/deb/debian/lmpipe PREFIX=/usr
	@pipelines/install/deb.sh $(BUILD)/deb $(VERSION)
