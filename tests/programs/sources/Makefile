all: slow quick
	@echo built
slow:
	@$(WAITER)
quick:
	@sleep 0.1
