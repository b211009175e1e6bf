//! Limits on a volume's I/O. The driver only hands them on, in the attachment, to piraeusdatastore/nri-volume-qos.

use bytesize::ByteSize;

use super::model::{Definition, Properties};
use crate::volume::{Context, Error, Parameters, Result};

const PREFIX: &str = "qos.linbit.com/";
const DEVICE: &str = "qos.linbit.com/device";
const LIMITS: [&str; 4] =
    ["qos.linbit.com/rbps", "qos.linbit.com/wbps", "qos.linbit.com/riops", "qos.linbit.com/wiops"];

fn property(limit: &str) -> String {
    format!("Aux/{limit}")
}

/// Every property of a definition that may hold a limit.
pub fn properties() -> [String; 4] {
    LIMITS.map(property)
}

/// Takes the class's limits, and gives the properties that store them. Zero is no limit.
pub fn take(given: &mut Parameters) -> Result<Properties> {
    let mut stored = Properties::new();
    for name in LIMITS {
        let limit = given.take_exact(name, "a number such as 4000 or 40Mi", |text| text.parse::<ByteSize>().ok())?;
        stored.extend(limit.filter(|limit| limit.0 > 0).map(|limit| (property(name), limit.0.to_string())));
    }
    given.discard(DEVICE);
    match given.take_under(PREFIX).into_keys().next() {
        Some(other) => Err(Error::UnknownParameter { name: format!("{PREFIX}{other}"), known: LIMITS.join(", ") }),
        None => Ok(stored),
    }
}

pub fn for_attachment(definition: &Definition, device_path: &str) -> Context {
    let limit = |name: &str| Some((name.to_owned(), definition.property(&property(name))?.to_owned()));
    let mut context: Context = LIMITS.into_iter().filter_map(limit).collect();
    if !context.is_empty() {
        context.insert(DEVICE.into(), device_path.into());
    }
    context
}
