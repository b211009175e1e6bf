// Package upstream runs Kubernetes' external storage tests without the rest of e2e.test, which is slow to compile.
package upstream

import (
	"flag"
	"os"
	"testing"

	"github.com/onsi/ginkgo/v2"
	"github.com/onsi/gomega"
	"k8s.io/kubernetes/test/e2e/framework"
	"k8s.io/kubernetes/test/e2e/framework/config"
	_ "k8s.io/kubernetes/test/e2e/storage/external"
)

func TestMain(tests *testing.M) {
	flags := flag.CommandLine
	framework.RegisterClusterFlags(flags)
	framework.RegisterCommonFlags(flags)
	config.CopyFlags(config.Flags, flags)
	flag.Parse()
	framework.AfterReadingAllFlags(&framework.TestContext)
	os.Exit(tests.Run())
}

func TestExternalStorage(test *testing.T) {
	gomega.RegisterFailHandler(framework.Fail)
	suite, reporter := framework.CreateGinkgoConfig()
	ginkgo.RunSpecs(test, "External storage", suite, reporter)
}
