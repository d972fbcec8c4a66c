//! Sorts rows into partitions.

use std::{collections::HashMap, sync::Arc};

use anyhow::{Context, Result};
use arrow_array::{
    ArrayRef, RecordBatch,
    cast::AsArray,
    types::{Date32Type, TimestampMicrosecondType},
};
use arrow_schema::DataType;
use iceberg::{
    arrow::arrow_primitive_to_literal,
    spec::{PartitionSpec, Struct, Transform},
    transform::create_transform_function,
};

use super::layout::Layout;
use crate::model::DAY_MICROS;

/// Each row's number, and its batch and place there.
type Members = (Vec<u32>, Vec<(usize, usize)>);

pub fn by_partition(
    layout: &Layout,
    spec: &PartitionSpec,
    batches: &[RecordBatch],
) -> Result<HashMap<Struct, Members>> {
    let types = spec.partition_type(&layout.schema)?;
    let (mut partitions, mut number) = (HashMap::<Struct, Members>::new(), 0);
    for (at, batch) in batches.iter().enumerate() {
        let mut columns = Vec::new();
        for (field, result) in spec.fields().iter().zip(types.fields()) {
            let source = layout
                .all
                .ids
                .iter()
                .position(|id| *id == field.source_id)
                .context("a partition's column is gone")?;
            columns.push(
                arrow_primitive_to_literal(
                    &transform(field.transform, batch.column(source))?,
                    &result.field_type,
                )?
                .into_iter(),
            );
        }
        for row in 0..batch.num_rows() {
            let members = partitions
                .entry(columns.iter_mut().map(|values| values.next().flatten()).collect())
                .or_default();
            members.0.push(number);
            members.1.push((at, row));
            number += 1;
        }
    }
    Ok(partitions)
}

fn transform(transform: Transform, column: &ArrayRef) -> Result<ArrayRef> {
    let input = match (transform, column.data_type()) {
        // The crate puts the last second of a day before 1970 into the next day.
        (Transform::Day, DataType::Timestamp(..)) => {
            let micros = column.as_primitive::<TimestampMicrosecondType>();
            return Ok(Arc::new(
                micros.unary::<_, Date32Type>(|micros| micros.div_euclid(DAY_MICROS) as i32),
            ));
        }
        // It truncates only this form.
        (Transform::Truncate(_), DataType::LargeBinary) => arrow_cast::cast(column, &DataType::Binary)?,
        _ => column.clone(),
    };
    Ok(create_transform_function(&transform)?.transform(input)?)
}

#[cfg(test)]
mod tests {
    use arrow_array::TimestampMicrosecondArray;

    use super::*;

    #[test]
    fn a_day_before_1970_keeps_its_last_second() {
        let times: ArrayRef =
            Arc::new(TimestampMicrosecondArray::from(vec![-DAY_MICROS - 500_000, -DAY_MICROS, -1, 0]));
        assert_eq!(
            transform(Transform::Day, &times).unwrap().as_primitive::<Date32Type>().values(),
            &[-2, -1, -1, 0]
        );
    }
}
