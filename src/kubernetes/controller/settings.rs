//! Who a controller is, and where it keeps its objects.

#[derive(Clone, Debug)]
pub struct Settings {
    /// The driver's name, such as `local.stowage.csi`.
    pub driver: String,
    /// Where the Lease and the controller's other objects are kept.
    pub namespace: String,
    /// What this controller calls itself in the Lease. No two running controllers may share it.
    pub identity: String,
}
