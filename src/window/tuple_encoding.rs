//! Serializes a struct in a checkpoint as a tuple, without its field names.

/// Implements `Serialize` for a struct as the tuple of the listed fields. A derive would write the field names into
/// every entry of a checkpoint.
///
/// List the fields in declaration order, in which a derived `Deserialize` reads them. The order is part of the format.
macro_rules! serialize_as_tuple {
    ($name:ident $(<$($parameter:ident),+>)? { $($field:ident),+ }) => {
        impl $(<$($parameter: serde::Serialize),+>)? serde::Serialize for $name $(<$($parameter),+>)? {
            #[inline]
            fn serialize<To: serde::Serializer>(&self, serializer: To) -> Result<To::Ok, To::Error> {
                serde::Serialize::serialize(&($(&self.$field,)+), serializer)
            }
        }
    };
}

pub(super) use serialize_as_tuple;
