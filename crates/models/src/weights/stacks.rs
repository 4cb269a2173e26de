//! Cutting and joining stored tensors, so that each slot has one. No data is read.

use std::collections::BTreeSet;

use super::quantised::SCALES;
use super::{ONE_CHECKPOINT, Stored, Weights};
use crate::family::Stack;
use crate::layout::EXPERTS;
use crate::scaled::FP8_BLOCK;
use crate::{Error, Result};

impl Weights {
    /// Replaces each such tensor, and its scales, with their parts. One that cannot be cut so stays as it is.
    pub(super) fn unstack(&mut self, (stack, parts): Stack) {
        let rows = |name: &str| match self.tensors.get(name)?.shape[..] {
            [rows, _] | [_, rows, _] if rows.is_multiple_of(parts.len()) => Some(rows),
            _ => None,
        };
        let mut names = BTreeSet::new();
        for (name, count) in
            self.tensors.keys().filter(|name| name.ends_with(stack)).filter_map(|name| Some((name, rows(name)?)))
        {
            names.insert(name.clone());
            // No block may lie across two parts.
            let whole_blocks = parts.len() == 1 || (count / parts.len()).is_multiple_of(FP8_BLOCK);
            let scales = SCALES.map(|suffix| format!("{name}{suffix}")).into_iter();
            names.extend(scales.filter(|scales| rows(scales).is_some_and(|rows| rows == count || whole_blocks)));
        }
        let fits = |name: &String, stored: &mut Stored| names.contains(name) && !stored.shape.contains(&0);
        let stacks: Vec<_> = self.tensors.extract_if(fits).collect();
        for (name, Stored { file, dtype, mut shape, data }) in stacks {
            let rows_axis = shape.len() - 2;
            let experts = shape[..rows_axis].iter().product();
            shape[rows_axis] /= parts.len();
            for (index, part) in parts.iter().enumerate() {
                let data = data.first().map_or_else(Vec::new, |whole| whole.shares(experts, index, parts.len()));
                let stored = Stored { file: file.clone(), dtype, shape: shape.clone(), data };
                self.tensors.insert(name.replace(stack, part), stored);
            }
        }
    }

    /// A slot's name, after that of the stack which may hold it.
    pub(super) fn spellings(&self, name: &str) -> String {
        let stacked = self.stacks.iter().find_map(|(stack, parts)| {
            let scope = parts.iter().find_map(|part| name.strip_suffix(part))?;
            Some(format!("{scope}{stack} or {name}"))
        });
        stacked.unwrap_or_else(|| name.into())
    }

    /// Joins experts that are stored one by one: `experts.3.up_proj.weight` is a part of `experts.up_proj.weight`.
    pub(super) fn stack_experts(&mut self) -> Result<()> {
        let stacks: BTreeSet<String> = self.tensors.keys().filter_map(|name| stack_of(name)).collect();
        for stack in stacks {
            let stacked = self.gather(&stack)?;
            self.tensors.insert(stack, stacked);
        }
        match self.tensors.iter().filter(|(name, _)| stack_of(name).is_some()).min_by_key(|&(name, _)| name) {
            Some((name, extra)) => {
                let problem = format!("holds {name:?}, but the config has only {} experts", self.experts);
                Err(Error::file(&extra.file, format!("{problem}; {ONE_CHECKPOINT}")))
            }
            None => Ok(()),
        }
    }

    fn gather(&mut self, stack: &str) -> Result<Stored> {
        let name = |expert: usize| stack.replacen(EXPERTS, &format!("{EXPERTS}{expert}."), 1);
        let mut take = |expert| {
            let problem = || format!("the weights have no tensor {:?}; {ONE_CHECKPOINT}", name(expert));
            self.tensors.remove(&name(expert)).ok_or_else(|| Error::file(&self.folder, problem()))
        };
        let mut stacked = take(0)?;
        for expert in 1..self.experts {
            let next = take(expert)?;
            if (next.dtype, &next.shape) != (stacked.dtype, &stacked.shape) {
                let problem = format!("{:?} differs in type or shape from the first expert's", name(expert));
                return Err(Error::file(&next.file, format!("{problem}; use the shards of one checkpoint")));
            }
            stacked.data.extend(next.data);
        }
        stacked.shape.insert(0, self.experts);
        Ok(stacked)
    }
}

/// The stack that holds a tensor of one expert.
fn stack_of(name: &str) -> Option<String> {
    let (scope, rest) = name.split_once(EXPERTS)?;
    let (number, module) = rest.split_once('.')?;
    number.parse::<usize>().ok().map(|_| format!("{scope}{EXPERTS}{module}"))
}
