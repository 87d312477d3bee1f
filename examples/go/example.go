// An executor in Go, straight from the WIT: it logs, counts its runs and returns its param.
// The generated bindings call Run in a package of this name.
package export_ondue_executor_handler

import (
	"time"

	types "go.bytecodealliance.org/pkg/wit/types"

	config "wit_component/ondue_executor_config"
	handler "wit_component/ondue_executor_handler"
	log "wit_component/ondue_executor_log"
	state "wit_component/ondue_executor_state"
	task "wit_component/ondue_executor_task"
)

// Run makes one attempt. The param is JSON, exactly as the producer wrote it.
func Run(param string) handler.Outcome {
	if config.Get("quiet").IsSome() {
		return handler.MakeOutcomeDone(types.None[string]())
	}
	log.Write(log.LevelInfo, "hello from go: "+task.Id())
	if counted := state.Increment("runs", 1); counted.IsErr() {
		return retry(counted.Err())
	}
	switch {
	case param == `"retry"` && task.Attempt() == 1:
		return retry("asked to retry")
	case param == `"snooze"`:
		return handler.MakeOutcomeSnooze(uint64(time.Hour.Milliseconds()))
	case param == `"fail"`:
		return handler.MakeOutcomeFail("asked to fail")
	}
	return handler.MakeOutcomeDone(types.Some(param))
}

func retry(reason string) handler.Outcome {
	return handler.MakeOutcomeRetry(handler.Retry{Reason: reason, AfterMs: types.None[uint64]()})
}
