package main

import (
	"fmt"
	"log/slog"
	"os"
	"time"

	"github.com/coreos/go-systemd/v22/daemon"
)

// notifyReady tells systemd that this process serves and is now the service's main process. After an upgrade, the old process can then
// exit without ending the service.
func notifyReady() {
	notify(fmt.Sprintf("MAINPID=%d\nSTATUS=Serving, version %s\n%s", os.Getpid(), currentVersion(), daemon.SdNotifyReady))
}

func notifyStopping(within time.Duration) {
	notify(fmt.Sprintf("%s\nEXTEND_TIMEOUT_USEC=%d", daemon.SdNotifyStopping, within.Microseconds()))
}

// notify does nothing outside systemd.
func notify(state string) {
	if _, err := daemon.SdNotify(false, state); err != nil {
		slog.Warn("cannot notify systemd", "error", err)
	}
}
