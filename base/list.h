#pragma once

#include <boost/intrusive/list.hpp>

namespace ark {

// An allocation-free list of objects that derive from Linked. An object leaves its list when it is
// destroyed, which is what makes a waiting coroutine safe to cancel.
using Linked =
    boost::intrusive::list_base_hook<boost::intrusive::link_mode<boost::intrusive::auto_unlink>>;
template <typename T>
using List = boost::intrusive::list<T, boost::intrusive::constant_time_size<false>>;

}  // namespace ark
