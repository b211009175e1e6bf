//! The volume that an import makes: what the request asks for, and otherwise what was exported.

use super::ImportRequest;
use super::manifest::Manifest;
use crate::volume::{
    CIPHERTEXT_PARAMETER, Capability, Format, Parameters, Placement, Requirements, Result, SizeRange, TransferError,
    VolumeSpec,
};

impl ImportRequest {
    pub(super) fn spec(self, manifest: &Manifest, into_pool: bool) -> Result<VolumeSpec> {
        let Self { name, size, filesystem, block, mut parameters, node: _ } = self;
        let capability = match (manifest.format, filesystem.or(manifest.filesystem)) {
            (Format::Files, _) if block => return Err(TransferError::FilesAsBlock.into()),
            (Format::Files, filesystem) => Capability::mount(filesystem),
            (Format::Image, filesystem) if filesystem != manifest.filesystem => {
                return Err(TransferError::OtherFilesystem.into());
            }
            (Format::Image, _) if size.is_some_and(|size| size < manifest.size_bytes) => {
                return Err(TransferError::SmallerThanImage(manifest.size_bytes).into());
            }
            // A pool then gives btrfs a UUID of its own. LINSTOR would format the disk.
            (Format::Image, Some(filesystem)) if into_pool && !block => Capability::mount(Some(filesystem)),
            (Format::Image, None) if into_pool && !block && manifest.encrypted => Capability::mount(None),
            (Format::Image, _) => Capability::block(),
        };
        let asked = Parameters::from(parameters.clone()).take_switch("encrypted")?;
        let implied = match manifest.format {
            Format::Image => Some(CIPHERTEXT_PARAMETER),
            Format::Files => asked.is_none().then_some("encrypted"),
        };
        parameters.extend(implied.filter(|_| into_pool && manifest.encrypted).map(|name| (name.into(), "true".into())));

        let encrypts = asked == Some(true);
        let was_image = manifest.kind.is_device() || manifest.format == Format::Image || encrypts;
        let given = parameters.iter().find(|(key, _)| key.eq_ignore_ascii_case("type"));
        let is_directory = match given.map(|(_, kind)| kind.eq_ignore_ascii_case("directory")) {
            Some(true) if manifest.format == Format::Image => return Err(TransferError::ImageAsDirectory.into()),
            Some(is_directory) => is_directory,
            None if !into_pool => false,
            // Only here is the type left to the backend. An image needs a size, which a plain tar does not give.
            None if manifest.is_plain_tar && size.is_some() && filesystem.is_none() => false,
            None => {
                let is_directory = !was_image && filesystem.is_none();
                parameters.insert("type".into(), if is_directory { "directory" } else { "image" }.into());
                is_directory
            }
        };
        let size = size.unwrap_or(manifest.size_bytes);
        if size.0 == 0 && !is_directory {
            return Err(TransferError::NoSize.into());
        }
        Ok(VolumeSpec {
            name: name.parse()?,
            size: SizeRange::new(size.0.try_into().unwrap_or(i64::MAX), 0)?,
            requirements: Requirements { capabilities: vec![capability], parameters: parameters.into() },
            origin: None,
            placement: Placement::default(),
        })
    }
}
