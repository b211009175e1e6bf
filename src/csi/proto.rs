//! The CSI messages, clients and servers, generated from `proto/csi.proto`.

tonic::include_proto!("csi.v1");
