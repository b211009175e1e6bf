// A stand-in for external-attacher. It turns VolumeAttachments into ControllerPublishVolume and
// ControllerUnpublishVolume calls, one at a time, and holds no finalizer on a PersistentVolume.
package main

import (
	"context"
	"flag"
	"fmt"
	"log"
	"slices"
	"time"

	"github.com/container-storage-interface/spec/lib/go/csi"
	"github.com/kubernetes-csi/csi-lib-utils/accessmodes"
	"github.com/kubernetes-csi/csi-lib-utils/connection"
	"github.com/kubernetes-csi/csi-lib-utils/rpc"
	core "k8s.io/api/core/v1"
	storage "k8s.io/api/storage/v1"
	meta "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/client-go/kubernetes"
	"k8s.io/client-go/rest"
)

const finalizer = "lab.test/attacher"

var (
	address    = flag.String("csi-address", "/run/csi/socket", "the driver's socket")
	filesystem = flag.String("default-fstype", "", "for a PersistentVolume that names none")
	timeout    = flag.Duration("timeout", 15*time.Second, "for each attempt")
)

type attacher struct {
	cluster      kubernetes.Interface
	driver       csi.ControllerClient
	capabilities rpc.ControllerCapabilitySet
}

func must[T any](value T, err error) T {
	if err != nil {
		log.Fatal(err)
	}
	return value
}

func main() {
	flag.Parse()
	ctx := context.Background()
	socket := must(connection.Connect(ctx, *address, nil, connection.WithTimeout(0)))
	if err := rpc.ProbeForever(ctx, socket, *timeout); err != nil {
		log.Fatal(err)
	}
	name := must(rpc.GetDriverName(ctx, socket))
	cluster := must(kubernetes.NewForConfig(must(rest.InClusterConfig())))
	self := attacher{cluster, csi.NewControllerClient(socket), must(rpc.GetControllerCapabilities(ctx, socket))}
	for range time.Tick(time.Second) {
		for _, attachment := range must(cluster.StorageV1().VolumeAttachments().List(ctx, meta.ListOptions{})).Items {
			if attachment.Spec.Attacher != name || attachment.Status.Attached && attachment.DeletionTimestamp == nil {
				continue
			}
			if err := self.settle(ctx, &attachment); err != nil {
				log.Print(attachment.Name, ": ", err)
			}
		}
	}
}

func (self attacher) settle(ctx context.Context, attachment *storage.VolumeAttachment) error {
	ctx, cancel := context.WithTimeout(ctx, *timeout)
	defer cancel()
	attachments := self.cluster.StorageV1().VolumeAttachments()
	volume, err := self.cluster.CoreV1().PersistentVolumes().Get(ctx, *attachment.Spec.Source.PersistentVolumeName, meta.GetOptions{})
	if err != nil {
		return err
	}
	node, err := self.nodeID(ctx, attachment.Spec)
	if err != nil {
		return err
	}
	if attachment.DeletionTimestamp != nil {
		request := csi.ControllerUnpublishVolumeRequest{VolumeId: volume.Spec.CSI.VolumeHandle, NodeId: node}
		if _, err = self.driver.ControllerUnpublishVolume(ctx, &request); err != nil {
			return err
		}
		attachment.Finalizers = nil
		_, err = attachments.Update(ctx, attachment, meta.UpdateOptions{})
		return err
	}
	attachment.Finalizers = []string{finalizer}
	if attachment, err = attachments.Update(ctx, attachment, meta.UpdateOptions{}); err != nil {
		return err
	}
	published, err := self.publish(ctx, volume.Spec, node)
	if err != nil {
		return err
	}
	attachment.Status = storage.VolumeAttachmentStatus{Attached: true, AttachmentMetadata: published.PublishContext}
	_, err = attachments.UpdateStatus(ctx, attachment, meta.UpdateOptions{})
	return err
}

func (self attacher) nodeID(ctx context.Context, wanted storage.VolumeAttachmentSpec) (string, error) {
	node, err := self.cluster.StorageV1().CSINodes().Get(ctx, wanted.NodeName, meta.GetOptions{})
	if err != nil {
		return "", err
	}
	index := slices.IndexFunc(node.Spec.Drivers, func(driver storage.CSINodeDriver) bool { return driver.Name == wanted.Attacher })
	if index < 0 {
		return "", fmt.Errorf("%s has not registered %s", wanted.NodeName, wanted.Attacher)
	}
	return node.Spec.Drivers[index].NodeID, nil
}

func (self attacher) publish(ctx context.Context, volume core.PersistentVolumeSpec, node string) (*csi.ControllerPublishVolumeResponse, error) {
	mode, err := accessmodes.ToCSIAccessMode(volume.AccessModes, self.capabilities[csi.ControllerServiceCapability_RPC_SINGLE_NODE_MULTI_WRITER])
	if err != nil {
		return nil, err
	}
	mount := csi.VolumeCapability_MountVolume{FsType: volume.CSI.FSType, MountFlags: volume.MountOptions}
	if mount.FsType == "" {
		mount.FsType = *filesystem
	}
	return self.driver.ControllerPublishVolume(ctx, &csi.ControllerPublishVolumeRequest{
		VolumeId:      volume.CSI.VolumeHandle,
		NodeId:        node,
		VolumeContext: volume.CSI.VolumeAttributes,
		VolumeCapability: &csi.VolumeCapability{
			AccessType: &csi.VolumeCapability_Mount{Mount: &mount},
			AccessMode: &csi.VolumeCapability_AccessMode{Mode: mode},
		},
	})
}
