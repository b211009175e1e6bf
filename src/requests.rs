//! Declares a JSON protocol in which each request fixes the type of its reply.

/// Takes a table of `Request -> Reply;` lines. It makes a struct for each request, the trait `Request` that names the
/// reply, and the enum `Message` that goes over the wire. A request with no arguments is sent as a bare string.
macro_rules! requests {
    (
        without_arguments { $($(#[$unit_doc:meta])* $unit:ident -> $unit_reply:ty;)* }
        $($(#[$doc:meta])* $name:ident $(($($position:ty),*))? $({ $($(#[$note:meta])* $field:ident: $type:ty),* })?
            -> $reply:ty;)*
    ) => {
        pub trait Request: Clone + Send + Sync + Into<Message> {
            type Reply: serde::Serialize + serde::de::DeserializeOwned + Send;
        }

        #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
        #[serde(rename_all = "snake_case")]
        pub enum Message {
            $($unit,)*
            $($name($name),)*
        }

        $(
            $(#[$unit_doc])*
            #[derive(Clone)]
            pub struct $unit;
            requests!($unit -> $unit_reply, |_| Message::$unit);
        )*
        $(
            $(#[$doc])*
            #[derive(Clone, Debug, serde::Serialize, serde::Deserialize)]
            pub struct $name $(($(pub $position),*);)? $({ $($(#[$note])* pub $field: $type),* })?
            requests!($name -> $reply, Message::$name);
        )*

        /// The answer to an `R`, as JSON.
        pub fn reply<R: Request>(value: R::Reply) -> serde_json::Result<Box<serde_json::value::RawValue>> {
            serde_json::value::to_raw_value(&value)
        }
    };
    ($name:ident -> $reply:ty, $wrap:expr) => {
        impl Request for $name {
            type Reply = $reply;
        }

        impl From<$name> for Message {
            fn from(request: $name) -> Self {
                ($wrap)(request)
            }
        }
    };
}

pub(crate) use requests;
