//! The upstream driver's parameters, and what they leave in LINSTOR.

use reqwest::Method;
use serde_json::json;

use super::cluster::*;
use crate::harness::*;

/// What upstream 1.12.0 calls the group of the class in [`wish`].
const GROUP: &str = "sc-47a507b4-0a1c-5c15-9e95-4865ccc380dc";

#[test]
fn stored_properties_and_context_keys_are_upstreams() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let wish = wish("pvc-1", Kind::Ext4).parameter("fsOpts", "-L tagged").parameter("mountOpts", "noatime");
        let wish =
            wish.parameter("csi.storage.k8s.io/pvc/name", "db").parameter("csi.storage.k8s.io/pvc/namespace", "shop");

        let volume = driver.create_with(wish)?;
        let attached = driver.attach_to(&volume, "n1")?;

        let (mut resource, device) = (cluster.resource(&volume)?, cluster.device(&volume, "n1")?);
        assert_eq!((volume.id.as_str(), &resource["group"]), ("pvc-1", &json!(GROUP)));
        let maker = resource["props"].as_object_mut().and_then(|props| props.remove(COMPLETED_BY));
        assert!(maker.is_some_and(|maker| maker.as_str().is_some_and(|maker| maker.starts_with("linstor-csi"))));
        let expected = json!({
            "Aux/csi.storage.k8s.io/pvc/name": "db",
            "Aux/csi.storage.k8s.io/pvc/namespace": "shop",
            "DrbdOptions/Net/rr-conflict": "retry-connect",
            "DrbdOptions/Resource/quorum": "majority",
        });
        assert_eq!(resource["props"], expected);
        assert_eq!(
            resource["volumes"][0]["props"],
            json!({"FileSystem/Type": "ext4", "FileSystem/MkfsParams": "-L tagged"})
        );
        assert_eq!(cmd!("e2label", device)?, "tagged");
        let expected = json!({
            "linstor.csi.linbit.com/uses-volume-context": "true",
            "linstor.csi.linbit.com/mount-options": "noatime",
            "linstor.csi.linbit.com/post-mount-xfs-opts": "",
            "linstor.csi.linbit.com/remote-access-policy": "true",
        });
        assert_eq!(json!(volume.created.volume_context), expected);
        let expected = json!({
            "linstor.csi.linbit.com/uses-publish-context": "true",
            "linstor.csi.linbit.com/device-path": device,
            "linstor.csi.linbit.com/fs-type": "ext4",
        });
        assert_eq!(json!(attached.publish_context), expected);
        Ok(())
    })
}

#[test]
fn every_spelling_of_a_class_gives_the_same_group() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let spellings: [&[(&str, &str)]; 5] = [
            &[("placementCount", "3"), ("storagepool", "pool_k8s")],
            &[("linstor.csi.linbit.com/autoPlace", "3"), ("linstor.csi.linbit.com/storagePool", "pool_k8s")],
            &[("AUTOPLACE", " 3\r\n"), ("StoragePool", " pool_k8s\n"), ("layerList", "drbd  Storage")],
            &[("autoPlace", "3"), ("storagePool", "pool_k8s"), ("encryption", "false"), ("example.com/team", "a")],
            &[
                ("autoPlace", "3"),
                ("storagePool", "pool_k8s"),
                ("sizeKiB", "1024"),
                ("nfsConfigTemplate", "default"),
                ("nfsServiceName", "nfs"),
                ("nfsSquash", "no_root_squash"),
                ("nfsRecoveryVolumeSize", "300Mi"),
            ],
        ];
        for (number, parameters) in spellings.into_iter().enumerate() {
            let volume = driver.create_with(class(&format!("v{number}"), Kind::Block, parameters))?;

            assert_eq!(cluster.resource(&volume)?["group"], GROUP, "{parameters:?}");
        }
        Ok(())
    })
}

#[test]
fn what_is_unsafe_or_misspelt_is_refused_by_name_before_any_change() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        for (name, value) in [
            ("postMountXfsOpts", "open notes"),
            ("overProvision", "-2"),
            ("qos.linbit.com/rbps", "fast"),
            ("qos.linbit.com/bps", "1000"),
            ("encryption", "true"),
            ("placementPolicy", "Even"),
            ("autoPlace", "three"),
            ("layerList", "raid"),
            ("resourceGroup", "../nodes"),
            ("storagePol", "pool_k8s"),
        ] {
            let refusal = driver.create_with(class("data", Kind::Ext4, &[(name, value)]));

            let message = refusal.assert_fails(Code::InvalidArgument, "").message().to_lowercase();
            assert!(message.contains(&name.to_lowercase()), "{name}: {message}");
        }
        driver.create_with(class("data", Kind::Btrfs, &[])).assert_fails(Code::InvalidArgument, "btrfs");
        assert!(cluster.changes()?.is_empty());
        Ok(())
    })
}

#[test]
fn encryption_limits_and_an_xfs_command_take_effect_as_upstream() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let encrypted = class("secret", Kind::Block, &[("encryption", "true"), ("layerList", "drbd luks storage")]);
        assert_eq!(cluster.resource(&driver.create_with(encrypted)?)?["layers"], json!(["DRBD", "LUKS", "STORAGE"]));
        let parameters = [
            ("postMountXfsOpts", "extsize 2m"),
            ("qos.linbit.com/rbps", "40Mi"),
            ("qos.linbit.com/wiops", "2k"),
            ("qos.linbit.com/riops", "0"),
        ];
        let limits = |volume| {
            let mut context = driver.attach_to(volume, "n1")?.publish_context;
            context.retain(|key, _| key.starts_with("qos."));
            Reply::Ok(json!(context))
        };

        let volume = driver.create_with(class("data", Kind::Xfs, &parameters))?;

        let attached = limits(&volume)?;
        let expected = json!({
            "qos.linbit.com/device": cluster.device(&volume, "n1")?,
            "qos.linbit.com/rbps": "41943040",
            "qos.linbit.com/wiops": "2000",
        });
        assert_eq!(attached, expected);
        assert_eq!(cluster.resource(&volume)?["props"]["Aux/qos.linbit.com/rbps"], "41943040");
        let copy = driver.create_with(class("copy", Kind::Xfs, &[]).cloning(&volume))?;
        assert_eq!(limits(&copy)?, json!({}));
        assert!(cmd!("xfs_io", "-c", "extsize", driver.bring_up(&volume)?)?.starts_with("[2097152]"));
        Ok(())
    })
}

#[test]
fn the_properties_of_a_class_hold_for_its_first_volume() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let parameters = [
            ("resourceGroup", "fast"),
            ("DrbdOptions/Net/protocol", "C"),
            ("property.linstor.csi.linbit.com/DrbdOptions/Resource/on-no-quorum", "suspend-io"),
        ];

        driver.create_with(class("data", Kind::Block, &parameters))?;

        let expected = json!({"DrbdOptions/Net/protocol": "C", "DrbdOptions/Resource/on-no-quorum": "suspend-io"});
        assert_eq!(cluster.state()?["groups"]["fast"]["props"], expected);
        let other = class("other", Kind::Block, &[parameters[0], ("DrbdOptions/Net/protocol", "A")]);
        driver.create_with(other).assert_fails(Code::FailedPrecondition, "DrbdOptions/Net/protocol");
        let invalid = class("other", Kind::Block, &[("property.linstor.csi.linbit.com/Nonsense", "1")]);
        driver.create_with(invalid).assert_fails(Code::InvalidArgument, "Nonsense");
        Ok(())
    })
}

#[test]
fn an_administrators_group_keeps_its_replicas_and_outlives_its_volumes() -> Result<()> {
    in_cluster(|cluster| {
        cluster.call(
            Method::POST,
            "v1/resource-groups",
            json!({"name": "safe", "select_filter": {"place_count": 3}}),
        )?;
        let driver = cluster.driver("n1")?;

        for count in ["", "0"] {
            let parameters = [("resourceGroup", "safe"), ("placementCount", count)];
            let volume = driver.create_with(class("data", Kind::Block, &parameters))?;

            assert_eq!(cluster.layout(&volume)?, "n1 n2 n3");
            driver.delete(&volume)?;
        }
        assert_eq!(cluster.names("groups")?, ["DfltRscGrp", "safe"]);
        Ok(())
    })
}

#[test]
fn resources_are_named_as_upstream_names_them() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let claim = [
            ("usePvcName", "true"),
            ("csi.storage.k8s.io/pvc/namespace", "shop"),
            ("csi.storage.k8s.io/pvc/name", "db"),
        ];

        assert_eq!(driver.create_with(class("pvc-1", Kind::Block, &claim))?.id, "shop-db");
        assert_eq!(
            driver.create_with(class("data[0]", Kind::Block, &[]))?.id,
            "vol-80255a05-426e-5d79-9929-01dd5bdf2bad"
        );
        Ok(())
    })
}

#[test]
fn two_claims_that_ask_for_one_resource_name_never_share_it() -> Result<()> {
    in_cluster(|cluster| {
        let driver = cluster.driver("n1")?;
        let create = |name, namespace, claim| {
            let wish = class(name, Kind::Block, &[("usePvcName", "true"), ("csi.storage.k8s.io/pvc/name", claim)]);
            driver.create_with(wish.parameter("csi.storage.k8s.io/pvc/namespace", namespace))
        };
        let volume = create("pvc-1", "shop-prod", "db")?;
        let expect_refusals = || {
            create("pvc-2", "shop", "prod-db").assert_fails(Code::AlreadyExists, "usePvcName");
            driver.create_with(class("shop-prod-db", Kind::Block, &[])).assert_fails(Code::AlreadyExists, "claim");
            create("pvc-1", "shop-prod", "db").map(|again| assert_eq!(again, volume))
        };

        expect_refusals()?;
        // The claim was deleted and made again, while its PersistentVolume was retained.
        create("pvc-3", "shop-prod", "db").assert_fails(Code::AlreadyExists, "usePvcName");

        let as_upstream_leaves_it = json!({"delete_props": ["Aux/stowage-name"]});
        cluster.call(Method::PUT, "v1/resource-definitions/shop-prod-db", as_upstream_leaves_it)?;
        Ok(expect_refusals()?)
    })
}
