// The two commands of Kubernetes' agnhost that its storage tests run.
package main

import (
	"os"

	"github.com/spf13/cobra"
	"k8s.io/kubernetes/test/images/agnhost/mounttest"
	"k8s.io/kubernetes/test/images/agnhost/pause"
)

func main() {
	agnhost := cobra.Command{Use: "agnhost"}
	agnhost.AddCommand(mounttest.CmdMounttest, pause.CmdPause)
	if agnhost.Execute() != nil {
		os.Exit(1)
	}
}
